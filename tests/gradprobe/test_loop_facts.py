"""What ``watch`` records of the loop itself, and what it warns of while the loop runs."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradprobe
from gradprobe.data.evidence.layers import InputSize, Modes
from gradprobe.data.evidence.loop import ChangedBetweenUpdates, LoopOrder

from .oracle import Net, mlp, squares

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def run(model, order, steps=4, before_step=lambda step: None, **options):
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.25))
    calls = {
        "clear": lambda: model.zero_grad(),
        "backward": lambda: squares(model, X).backward(),
        "clip norm": lambda: clip_grad_norm_(model.parameters(), 0.125),
        "clip value": lambda: nn.utils.clip_grad_value_(model.parameters(), 0.5),
        "update": lambda: optimizer.step(),
    }
    with gradprobe.watch(model, **{"warn": False} | options) as recorder:
        for step in range(steps):
            before_step(step)
            for name in order:
                calls[name]()
    return recorder.history


def events(history, kind):
    found = {step.number: step.event(kind) for step in history.all_steps}
    return {number: event for number, event in found.items() if event}


USUAL = ["clear", "backward", "update"]


def test_the_calls_are_noted_once_with_their_lines_and_limits(tmp_path):
    order = ["clear", "backward", "clip value", "clip norm", "update"]
    run(mlp(), order, path=tmp_path / "run.jsonl")
    history = gradprobe.History.load(tmp_path / "run.jsonl")
    ((number, event),) = events(history, LoopOrder).items()
    assert number == 0 and [call.action for call in event.calls] == order
    assert [call.limit for call in event.calls] == [None, None, 0.5, 0.125, None]
    for call in event.calls:
        assert call.line.file.endswith("test_loop_facts.py")
        assert not call.line.file.startswith("/")
        assert call.line.text.startswith(f'"{call.action}"')
    assert {(step.clip_limit, step.lr) for step in history.all_steps} == {(0.125, 0.25)}


@pytest.mark.parametrize("every", [2, 3, 7])
@pytest.mark.parametrize(
    "order", [USUAL, ["backward", "update", "clear"], [*USUAL, "clip norm"]]
)
def test_a_recorded_step_has_all_its_calls_whatever_is_passed_over(order, every):
    def last_calls(every):
        history = run(mlp(), order, steps=15, every=every)
        return list(events(history, LoopOrder).values())[-1].calls

    assert last_calls(every) == last_calls(1)


def test_a_step_says_whether_its_clip_bit():
    history = run(mlp(), ["clear", "backward", "clip norm", "update"], steps=12)
    clipped = [step.clipped for step in history.all_steps]
    assert clipped == [step.norm > 0.125 for step in history.all_steps]
    assert set(clipped) == {True, False}


def test_a_call_after_the_update_leads_the_next_step():
    history = run(mlp(), [*USUAL, "clip norm"])
    actions = [call.action for call in events(history, LoopOrder)[1].calls]
    assert actions == ["clip norm", *USUAL]
    assert {step.clip_limit for step in history.all_steps} == {None}


def test_eval_mode_is_noted_when_it_changes():
    model = mlp().insert(1, nn.BatchNorm1d(8)).append(nn.Dropout(0.0))
    history = run(model, USUAL, before_step=lambda step: model.train(step < 2))
    assert events(history, Modes) == {
        0: Modes(names=[], layer_count=1, model_is_training=True),
        2: Modes(names=["1"], layer_count=1, model_is_training=False),
    }


def test_a_write_through_data_between_updates_is_seen():
    def overwrite(step):
        if step == 2:
            model[0].bias.data += 1

    history = run(model := mlp(), USUAL, before_step=overwrite)
    ((number, event),) = events(history, ChangedBetweenUpdates).items()
    assert (number, event.names) == (2, ["0.bias"])
    assert event.change == pytest.approx(math.sqrt(8))


def test_a_flag_on_a_module_is_noted():
    (model := mlp())[2].requires_grad = False
    assert run(model, USUAL).facts.flagged_frozen == ["2"]


def test_an_input_by_keyword_is_seen():
    model = Net(lambda net, x: net.layer(input=100 * x), layer=nn.Linear(4, 2))
    event = run(model, USUAL, steps=1).all_steps[0].event(InputSize)
    assert event.peak == pytest.approx(100 * X.abs().max().item())


def test_an_optimizer_that_is_gone_still_counts():
    model = mlp()
    lasting = torch.optim.SGD(model[1:].parameters(), 0.1)
    with gradprobe.watch(model) as recorder:
        for _ in range(3):
            model.zero_grad()
            squares(model, X).backward()
            lasting.step()
            torch.optim.SGD(model[0].parameters(), 0.1).step()
    assert recorder.history.facts.not_optimized == []


def alerts(recwarn):
    return [str(each.message) for each in recwarn if "at step" in str(each.message)]


def test_a_certain_problem_is_warned_of_once_and_in_time(recwarn):
    counts = []
    order = ["backward", "clear", "update"]
    run(mlp(), order, 40, lambda step: counts.append(len(alerts(recwarn))), warn=True)
    assert counts[0] == 0 and counts[8] == counts[-1] == 1
    assert "cleared-early" in alerts(recwarn)[0]


def test_a_nan_is_warned_of_at_its_own_step(recwarn):
    def poison(step):
        if step == 21:
            model[0].weight.data[0, 0] = math.nan

    run(model := mlp(), USUAL, 24, poison, warn=True)
    assert any("at step 21: problem (non-finite)" in each for each in alerts(recwarn))


def test_a_known_finding_can_be_ignored(recwarn):
    run(mlp(), ["backward", "clear", "update"], 10, warn=True, ignore=["cleared-early"])
    assert not any("(cleared-early)" in each for each in alerts(recwarn))
    with pytest.raises(ValueError, match="no-such-kind"):
        gradprobe.watch(mlp(), ignore=["no-such-kind"])
