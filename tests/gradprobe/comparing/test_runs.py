"""Two histories: drift agrees, and a jump is placed at its step and stage."""

import copy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradprobe
from gradprobe import History, compare_runs
from gradprobe.__main__ import main
from gradprobe.data.evidence.fingerprints import Fingerprint
from gradprobe.diagnosis.comparing import differences

from .models import LanguageModel, Text, WrongGelu, convolutional
from .training import Training, adam, momentum, network

ROOT = Path(__file__).parents[3]


@pytest.fixture
def training(seed):
    return Training(seed)


def against(training, **changes):
    return compare_runs(training.run(), replace(training, **changes).run())


def expect(result, agree, stage=None, step=None, words=""):
    assert (result.agree, result.stage, result.step) == (agree, stage, step), result
    assert words in str(result)


def as_older(history):
    """What the release before recorded."""
    history = copy.deepcopy(history)
    for step in history.all_steps:
        step.events = []
        del step.table.columns["weight_norm"]
    return history


# Drift


def test_micro_batches_only_drift(training):
    expect(against(training), True, words="identical")
    expect(against(training, parts=4), True, words="drift")


def test_autocast_only_drifts(training):
    training.make_model = partial(network, nn.GELU)
    expect(against(training, autocast=True), True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make_optimizer", [adam, momentum])
def test_drift_that_grows_large_is_still_drift(seed, make_optimizer):
    def channels_last():
        return convolutional().to(memory_format=torch.channels_last)

    training = Training(seed, convolutional, make_optimizer, 150, shape=(16, 3, 8, 8))
    expect(against(training, make_model=channels_last), True)


def test_dividing_the_gradients_afterwards_agrees(training):
    def divide(model, number):
        for parameter in model.parameters():
            parameter.grad /= 4

    expect(against(training, parts=4, divisor=1, before_update=divide), True)


def test_a_wrapper_and_every_change_nothing(training):
    wrapped = against(training, make_model=lambda: nn.Sequential(network()), every=4)
    expect(wrapped, True, words="identical")


# Jumps


def test_other_weights(training):
    result = against(training, seed=training.seed + 50)
    expect(result, False, "weights", 0)
    assert result.names[0] == "0.weight"


def test_a_small_fault_going_forward(training):
    training.make_model = partial(network, nn.GELU)
    tanh = partial(network, partial(nn.GELU, "tanh"))
    result = against(training, make_model=tanh, parts=2)
    expect(result, False, "forward", 0)
    assert result.names == ["2"]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_loss_that_is_not_divided(training, autocast):
    result = against(training, parts=4, divisor=1, autocast=autocast)
    expect(result, False, "loss", 0, "number of micro-batches")
    assert result.factor == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("parts", [1, 4])
def test_a_wrong_backward_pass(training, parts):
    training.make_model = partial(network, nn.GELU)
    result = against(training, make_model=partial(network, WrongGelu), parts=parts)
    expect(result, False, "backward", 0)
    assert result.names == ["1", "2"]


def test_a_jump_in_the_middle_of_drift(training):
    def clip_late(model, number):
        if number == 4:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    def meddle(model, number):
        if number == 3:
            model[4].weight.register_hook(torch.zeros_like)

    result = against(training, parts=4, before_update=clip_late)
    expect(result, False, "update", 4, "clipping")
    result = against(training, parts=4, before_update=meddle)
    expect(result, False, "backward", 4)
    assert result.names == ["4.weight"]


def test_other_optimizers(training):
    def other(**settings):
        make = partial(torch.optim.AdamW, **{"lr": 1e-2} | settings)
        return against(training, make_optimizer=make)

    expect(other(fused=True), True)
    expect(other(lr=1.01e-2), False, "rate", 0, "0.01 against 0.0101")
    expect(other(weight_decay=0), False, "update", 0, "weight_decay is 0.01 against 0")
    result = against(training, make_optimizer=lambda weights: adam(list(weights)[1:]))
    expect(result, False, "update", 0)
    assert result.names == ["0.weight"]


def test_padding_is_not_taken_for_other_data(seed):
    class Masked(LanguageModel):
        def forward(self, tokens, mask):
            return super().forward(tokens)

    text = Text()
    text.tokens[text.targets < 0] = 7

    def run(step):
        torch.manual_seed(seed)
        model = Masked()
        optimizer = adam(model.parameters())
        with gradprobe.watch(model) as watcher:
            step(lambda tokens: model(tokens, tokens != 7))
            optimizer.step()
        return watcher.history

    whole = run(text.whole)
    right = run(partial(text.accumulated, trim=True))
    assert differences(whole, right).series["data"] < 1e-6
    expect(compare_runs(whole, right), True)
    wrong = run(partial(text.mean_of_means, trim=True))
    expect(compare_runs(whole, wrong), False, "loss", 0)


def test_dropout_with_micro_batches_cannot_be_told(training):
    def twice():
        return nn.Sequential(nn.Dropout(0.2), network(dropout=0.2))

    training.make_model = twice
    expect(against(training, parts=4), None, None, 0, "dropout")


# Resuming


@pytest.mark.parametrize(
    ("forget", "stage", "step", "words"),
    [
        ("head", "weights", 3, "Lost in resuming: '4.weight'."),
        ("weights", "weights", 3, "Lost in resuming: '0.weight', '0.bias'"),
        ("data", "data", 3, "the place in the data"),
        ("random", "forward", 3, "the random state"),
        ("schedule", "rate", 4, "the schedule"),
        ("moments", "update", 3, "the optimizer's moments"),
    ],
)
def test_what_a_resumed_run_lost(training, forget, stage, step, words):
    training.make_model = partial(network, dropout=0.2)
    whole = training.run()
    resumed = replace(training, steps=2).run(training.checkpoints[3], [forget])
    expect(compare_runs(whole, resumed), False, stage, step, words)
    expect(compare_runs(resumed, whole), False, stage, step - 3, words)


def test_resuming_well_and_losing_several_things(training):
    training.make_optimizer = momentum
    whole = training.run()
    resumed = training.run(training.checkpoints[3])
    expect(compare_runs(whole, resumed), True, words="resumes the first at step 3")
    assert differences(whole, resumed).steps == [3, 4, 5]
    resumed = training.run(training.checkpoints[3], ["data", "moments"])
    words = "the place in the data; the optimizer's moments"
    expect(compare_runs(whole, resumed), False, "data", 3, words)


def test_two_runs_from_one_checkpoint(training):
    training.run()
    whole = training.run(training.checkpoints[3])
    forgetful = training.run(training.checkpoints[3], ["moments"])
    expect(compare_runs(whole, forgetful), False, "update", 0, "holds no moments")


def test_resuming_between_recorded_steps(training):
    training.every = 4
    whole = training.run()
    resumed = training.run(training.checkpoints[3])
    expect(compare_runs(whole, resumed), True, words="at step 3")


def test_moments_that_are_lost_between_recorded_steps(training):
    training.every = 5
    whole = training.run()
    forgetful = training.run(training.checkpoints[2], ["moments"])
    expect(compare_runs(whole, forgetful), False, "update", 2, "holds no moments")
    expect(compare_runs(forgetful, whole), False, "update", 0, "first's optimizer")


def test_a_parting_between_recorded_steps_is_given_no_stage(training):
    def shrink(model, number):
        if number == 2:
            model[4].weight.data *= 0.5

    training.every = 5
    expect(against(training, before_update=shrink), False, None, 3, "every=1")


def test_runs_that_do_not_overlap_cannot_be_told(training):
    training.run()
    first_part = replace(training, steps=4).run()
    resumed = training.run(training.checkpoints[4])
    expect(compare_runs(first_part, resumed), None, words="overlap")


# Histories and the command


def test_older_histories_are_compared_on_what_they_have(training):
    whole = as_older(training.run())
    expect(compare_runs(whole, replace(training, parts=4).run()), True, words="Without")
    resumed = as_older(training.run(training.checkpoints[3], ["schedule"]))
    expect(compare_runs(whole, resumed), False, "rate", 4)
    under_autocast = as_older(replace(training, autocast=True).run())
    expect(compare_runs(whole, under_autocast), None, None, 0, "autocast")
    oldest = History.load(ROOT / "tests/gradprobe/version-1.jsonl")
    assert compare_runs(oldest, oldest).agree
    assert not compare_runs(oldest, whole).agree


def test_fingerprints_add_up_over_micro_batches(training):
    whole = training.run().all_steps[0].event(Fingerprint)
    parts = replace(training, parts=4).run().all_steps[0].event(Fingerprint)
    assert (whole.forward_passes, parts.forward_passes) == (1, 4)
    assert (parts.batch.rows, parts.batch.elements) == (16, 128)
    assert parts.batch.signed_sum == pytest.approx(whole.batch.signed_sum, abs=1e-4)


def test_the_weight_norm_is_the_norm_before_the_update(training):
    row = next(r for r in training.run().rows() if r["name"] == "0.weight")
    weight = training.checkpoints[0]["weights"]["0.weight"]
    assert row["weight_norm"] == pytest.approx(weight.norm().item())


def test_the_curves_cross_their_limit_where_the_runs_part(training):
    curves = differences(training.run(), replace(training, divisor=2).run())
    assert curves.series["gradient norms"][0] == pytest.approx(0.5)
    assert curves.limit[0] < 1e-3 and not np.any(curves.series["data"])


def test_the_command(tmp_path, monkeypatch, capsys):
    training = Training(make_model=partial(network, dropout=0.2), steps=2)
    training.run().save(tmp_path / "a.jsonl")
    replace(training, divisor=2).run().save(tmp_path / "b.jsonl")
    replace(training, steps=5).run()
    training.run(training.checkpoints[-1]).save(tmp_path / "later.jsonl")
    monkeypatch.chdir(tmp_path)
    for other, code in {"a": 0, "b": 1, "later": 2, "missing": 2}.items():
        monkeypatch.setattr(
            sys, "argv", ["gradprobe", "compare", "a.jsonl", f"{other}.jsonl"]
        )
        assert main() == code
    output = capsys.readouterr()
    assert "differ (loss)" in output.out and "missing.jsonl" in output.err

    script = (
        "import sys, gradprobe;"
        "history = gradprobe.History.load(sys.argv[1]);"
        "assert gradprobe.compare_runs(history, history) and 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.jsonl"], cwd=ROOT, check=True
    )


def test_what_is_no_history_is_refused(training):
    with pytest.raises(TypeError, match="not str"):
        compare_runs("a.jsonl", "b.jsonl")
    with pytest.raises(ValueError, match="empty"):
        compare_runs(History(), History())


def run_with_one_odd_step(seed, every, clears=True, limit=0.01):
    torch.manual_seed(seed)
    model = network()
    optimizer = adam(model.parameters())
    with gradprobe.watch(model, every=every, warn=False) as watcher:
        for step in range(12):
            if clears or step != 7:
                optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            if limit or step != 7:
                own_limit = limit if step == 7 else 0.01
                nn.utils.clip_grad_norm_(model.parameters(), own_limit)
            optimizer.step()
    return watcher.history


@pytest.mark.parametrize("every", [1, 2, 5])
@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ({"clears": False}, "backward"),
        ({"limit": 0.02}, "update"),
        ({"limit": None}, "update"),
    ],
)
def test_one_odd_step_shows_even_if_it_is_passed_over(seed, every, fault, stage):
    usual = run_with_one_odd_step(seed, every)
    odd = run_with_one_odd_step(seed, every, **fault)
    expect(compare_runs(usual, odd), False, stage, 7)


@pytest.mark.parametrize("every", [1, 4])
def test_a_limit_that_carries_the_loss_scale_is_the_same_limit(seed, every):
    def run(unscales_first):
        torch.manual_seed(seed)
        model = network(nn.Tanh)
        optimizer = momentum(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        with gradprobe.watch(model, every=every, warn=False) as watcher:
            for _ in range(6):
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(16, 8)).square().mean()).backward()
                if unscales_first:
                    scaler.unscale_(optimizer)
                limit = 0.1 if unscales_first else 0.1 * scaler.get_scale()
                nn.utils.clip_grad_norm_(model.parameters(), limit)
                scaler.step(optimizer)
                scaler.update()
        return watcher.history

    expect(compare_runs(run(True), run(False)), True)
