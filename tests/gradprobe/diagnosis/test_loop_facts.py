"""Faults that the order of the calls, the modes and the flags show."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradprobe
from gradprobe.data.evidence.loop import LoopOrder
from gradprobe.diagnosis import certain_problems, overview
from tests.cases.runs.kit import Net, classify, train


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def verdicts(history):
    return [(each.kind, each.severity) for each in gradprobe.diagnose(history)]


def loop_of(order, limit=1.0, steps=5):
    """Each letter is a call: zero_grad, backward, clip, clip by value, update."""
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with gradprobe.watch(model) as watcher:
        for letter in order * steps:
            if letter == "z":
                optimizer.zero_grad()
            elif letter == "b":
                classify(model).backward()
            elif letter == "c":
                clip_grad_norm_(model.parameters(), limit)
            elif letter == "v":
                nn.utils.clip_grad_value_(model.parameters(), limit)
            else:
                optimizer.step()
    return watcher.history


@pytest.mark.parametrize(
    ("order", "kind", "call"),
    [
        ("zbuc", "misplaced-clip", "clip_grad_norm_("),
        ("zcbu", "misplaced-clip", "clip_grad_norm_("),
        ("buvz", "misplaced-clip", "clip_grad_value_("),
        ("bzu", "cleared-early", "optimizer.zero_grad()"),
        ("bu", "not-cleared", "optimizer.step()"),
        ("zbubu", "not-cleared", "optimizer.zero_grad()"),
        ("zbzbzbu", "discarded", "optimizer.zero_grad()"),
        ("zb", "no-update", ".backward()"),
    ],
)
def test_a_misplaced_call_is_given_with_its_line(order, kind, call):
    (finding,) = gradprobe.diagnose(loop_of(order))
    assert (finding.kind, finding.severity) == (kind, "problem")
    assert call in finding.line.text
    assert f"test_loop_facts.py:{finding.line.number} in loop_of" in str(finding)


@pytest.mark.parametrize("order", ["zbcu", "bcuz", "zbbcu", "zbcbcu", "zbvu"])
def test_a_sound_order(order):
    assert verdicts(loop_of(order)) == []


@pytest.mark.parametrize("clip", "cv")
@pytest.mark.parametrize("limit", [0.12, 0.125, 0.0317, 50.0])
def test_the_limit_of_a_clip_changes_no_verdict(limit, clip):
    assert verdicts(loop_of(f"zbzbzb{clip}u", limit)) == [("discarded", "problem")]
    assert verdicts(loop_of(f"zbu{clip}", limit)) == [("misplaced-clip", "problem")]


def test_a_clip_that_only_measures_may_come_late():
    assert verdicts(loop_of("zbuc", float("inf"))) == []


def test_a_limit_of_zero_is_not_taken_for_zero_grad():
    (finding,) = gradprobe.diagnose(loop_of("zbcu", 0.0))
    assert finding.kind == "cleared-early"
    assert "clip_grad_norm_(" in finding.line.text


def test_an_update_above_backward_is_the_line_to_move():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with gradprobe.watch(model) as watcher:
        for _ in range(5):
            optimizer.zero_grad()
            optimizer.step()
            classify(model).backward()
    (finding,) = gradprobe.diagnose(watcher.history)
    assert finding.line.text == "optimizer.step()"
    assert "Move it after backward()" in finding.message


@pytest.mark.parametrize("order", ["zbuc", "bzu", "bu"])
def test_a_misplaced_call_is_certain_after_three_steps(order):
    history = loop_of(order, steps=3)
    assert certain_problems(history) == gradprobe.diagnose(history) != []


def test_the_overview_counts_the_clipped_steps():
    assert "clipped at 5 of 5 steps (100%)" in overview(loop_of("zbcu", 0.01))
    assert "clipped at 0 of 5 steps (0%)" in overview(loop_of("zbcu", 100.0))


def test_a_history_with_no_order_of_calls_gets_no_line_and_no_guess():
    def as_released(history):
        old = gradprobe.History()
        old.facts = history.facts
        for step in history.all_steps:
            events = [each for each in step.events if not isinstance(each, LoopOrder)]
            old.append(dataclasses.replace(step, events=events, clip_limit=None))
        return old

    (finding,) = gradprobe.diagnose(as_released(loop_of("bzu")))
    assert (finding.kind, finding.line) == ("cleared-early", None)
    assert "The line is not known" in finding.message
    assert verdicts(as_released(loop_of("zbzbzbcu", 0.12))) == [("discarded", "note")]


# Modes


def with_validation(after_validation, before=lambda model: None):
    model = nn.Sequential(
        nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), Net(inputs=32)
    )
    before(model)

    def loss_at(step):
        if step == 4:
            model.eval()
            with torch.no_grad():
                classify(model)
            after_validation(model)
        return classify(model)

    with gradprobe.watch(model) as watcher:
        train(model, loss_at, steps=8)
    return watcher.history


def test_eval_mode_left_on():
    (finding,) = gradprobe.diagnose(with_validation(lambda model: None))
    assert (finding.kind, finding.severity, finding.step) == ("eval-mode", "problem", 4)
    assert finding.names == ["1", "2"]
    assert verdicts(with_validation(nn.Module.train)) == []


def test_eval_mode_that_may_be_meant():
    def freeze_statistics(model):
        model.train()
        model[1].eval()

    assert verdicts(with_validation(freeze_statistics, freeze_statistics)) == []
    assert verdicts(with_validation(freeze_statistics)) == [("eval-mode", "note")]
    always = with_validation(nn.Module.eval, nn.Module.eval)
    assert verdicts(always) == [("eval-mode", "note")]


# Flags, weights and layers that change


@pytest.mark.parametrize("is_left_out", [False, True])
def test_a_flag_on_a_module_freezes_nothing(is_left_out):
    model = Net()
    model.stem.requires_grad = False
    if is_left_out:
        model.stem.requires_grad_(False)
    with gradprobe.watch(model) as watcher:
        train(model, steps=3)
    assert verdicts(watcher.history) == [("not-frozen", "problem")] * (not is_left_out)


@pytest.mark.parametrize("swaps_back", [False, True])
def test_averaged_weights_that_are_left_in(swaps_back):
    model = Net()
    average = copy.deepcopy(model)

    def load(source):
        for parameter, value in zip(model.parameters(), source.parameters()):
            parameter.data.copy_(value)

    def loss_at(step):
        if step == 5:
            live = copy.deepcopy(model)
            load(average)
            if swaps_back:
                load(live)
        return classify(model)

    with gradprobe.watch(model) as watcher:
        train(model, loss_at, steps=8)
    assert verdicts(watcher.history) == [("overwritten", "note")] * (not swaps_back)


@pytest.mark.parametrize("has_new_optimizer", [False, True])
def test_a_head_that_is_replaced_inside_the_block(has_new_optimizer):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with gradprobe.watch(model) as watcher:
        train(model, optimizer=optimizer, steps=6)
        model.head = nn.Linear(48, 10)
        train(model, optimizer=None if has_new_optimizer else optimizer, steps=6)
    expected = [] if has_new_optimizer else [("not-in-optimizer", "problem")]
    assert verdicts(watcher.history) == expected


def test_a_head_that_is_used_through_its_weight():
    model = Net()

    def loss_at(step):
        features = model.body(model.stem(torch.randn(8, 64)))
        return F.linear(features, model.head.weight, model.head.bias).square().mean()

    with gradprobe.watch(model) as watcher:
        train(model, loss_at, steps=3)
    assert verdicts(watcher.history) == []


def test_a_measurement_that_was_switched_off_is_told():
    history = loop_of("zbu")
    history.facts.switched_off["dead units"] = "from step 3 on, after MemoryError"
    (finding,) = gradprobe.diagnose(history)
    assert (finding.kind, finding.severity) == ("switched-off", "note")
    assert "dead units from step 3 on, after MemoryError" in finding.message


@pytest.mark.parametrize("every", [2, 3])
def test_an_optimizer_whose_turns_are_all_passed_over(every):
    players = nn.ModuleDict({"first": nn.Linear(4, 1), "second": nn.Linear(4, 1)})
    first, second = [torch.optim.SGD(p.parameters(), 0.01) for p in players.values()]
    with gradprobe.watch(players, every=every, warn=False) as watcher:
        for _ in range(8):
            first.zero_grad()
            players.first(torch.randn(8, 4)).square().mean().backward()
            first.step()
            players.second(torch.randn(8, 4)).square().mean().backward()
            second.step()
    findings = {each.kind: each for each in gradprobe.diagnose(watcher.history)}
    if every == 2:
        assert findings["passed-over"].names == ["second"]
        assert findings["not-cleared"].line is None
    else:
        assert "passed-over" not in findings
        assert findings["not-cleared"].line.text == "second.step()"
