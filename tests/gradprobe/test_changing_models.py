"""A model that changes inside the block gets the norms of the model as it now is."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gradprobe
from gradprobe.data.evidence.layers import ModelChanged

from .oracle import Net, close, norms, squares, statuses, total_norm, truth

pytestmark = pytest.mark.filterwarnings("error:::gradprobe")
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def network():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(4, 2))


def new_head(model):
    model[4] = nn.Linear(4, 3)


def adapter(model):
    model.requires_grad_(False)
    parts = {"base": model[2], "down": nn.Linear(4, 2), "up": nn.Linear(2, 4)}
    model[2] = Net(lambda net, x: net.base(x) + net.up(net.down(x)), **parts)


def deleted_layer(model):
    del model[2]


def new_activation(model):
    model[1] = nn.Softsign()


def new_bias(model):
    model[2].bias = nn.Parameter(torch.ones(4))


def dropped_bias(model):
    model[0].bias = None


def tied(model):
    model[2].weight = model[0].weight


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    model[0].weight = model[0].weight.detach()  # so that the oracle can copy it


def weight_norm(model):
    nn.utils.parametrizations.weight_norm(model[0])


def reloaded(model):
    model.load_state_dict(network().state_dict(), assign=True)


CHANGES = [
    *(new_head, adapter, deleted_layer, new_activation),
    *(new_bias, dropped_bias, tied, pruned),
]


def train(model, recorder, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    totals = []
    for _ in range(steps):
        model.zero_grad()
        squares(model, X).backward()
        totals.append(total_norm(model))
        if isinstance(recorder, gradprobe.Recorder):
            recorder.step()
        optimizer.step()
    return totals


@pytest.mark.parametrize("tool", [gradprobe.watch, gradprobe.Recorder])
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_has_the_new_models_rows(change, steps_before, tool):
    model = network()
    with tool(model) as recorder:
        train(model, recorder, steps_before)
        change(model)
        twin = copy.deepcopy(model)
        train(model, recorder, 8)
    history = recorder.history
    assert norms(history, steps_before) == close(truth(twin, squares, X))
    assert history.all_steps[steps_before].event(ModelChanged)
    findings = gradprobe.diagnose(history)
    assert not [str(each) for each in findings if each.severity == "problem"]


@pytest.mark.parametrize("change", [*CHANGES, weight_norm, reloaded])
def test_a_change_between_recorded_steps(change):
    model = network()
    with gradprobe.watch(model, every=5) as recorder:
        totals = train(model, recorder, 2)
        change(model)
        totals += train(model, recorder, 5)
    found = [moment["norm"] for moment in recorder.history.timeline()]
    assert found == pytest.approx(totals, rel=1e-5)


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("change", [dropped_bias, deleted_layer])
def test_a_step_whose_end_shows_late_keeps_what_is_then_removed(change, every):
    model = network()
    # The other gradients go unused, so a second optimizer might yet follow.
    optimizer = torch.optim.SGD(model[4].parameters(), 0.05)
    totals = []
    with gradprobe.watch(model, every=every, warn=False) as recorder:
        for step in range(5):
            model.zero_grad()
            if step == 3:
                change(model)
            squares(model, X).backward()
            totals.append(total_norm(model))
            optimizer.step()
    found = [step.norm for step in recorder.history.all_steps]
    assert found == pytest.approx(totals, rel=1e-5)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("change", [deleted_layer, weight_norm])
def test_a_change_between_micro_batches(change, every):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with gradprobe.watch(model, every=every, warn=False) as recorder:
        train(model, recorder, 1)
        model.zero_grad()
        squares(model, X).backward()
        change(model)
        squares(model, X).backward()
        total = total_norm(model)
        optimizer.step()
    assert recorder.history.all_steps[-1].norm == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, lambda layer: torch.compile(layer, backend="eager")]
)
def test_a_layer_that_is_only_wrapped_keeps_its_name(wrap):
    model = network()
    with gradprobe.watch(model) as recorder:
        train(model, recorder, 1)
        twin = copy.deepcopy(model)
        model[2] = wrap(model[2])
        train(model, recorder, 1)
    assert norms(recorder.history, 1) == close(truth(twin, squares, X))


def test_weights_that_are_untied():
    tied(model := network())
    with gradprobe.watch(model) as recorder:
        train(model, recorder, 1)
        model[2].weight = nn.Parameter(torch.randn(4, 4))
        expected = truth(model, squares, X)
        train(model, recorder, 1)
    assert norms(recorder.history, 1) == close(expected)


def test_a_layer_that_forward_makes_is_not_called_unused():
    def forward(net, x):
        net.late = nn.Linear(4, 2)
        return net.late(net.first(x))

    model = Net(forward, first=nn.Linear(4, 4))
    with gradprobe.watch(model) as recorder:
        (total,) = train(model, recorder, 1)
    assert statuses(recorder.history) == {
        "first": "ok",
        "late": "could not be observed",
    }
    assert recorder.history.timeline()[0]["norm"] == pytest.approx(total)


@pytest.mark.parametrize("tool", [gradprobe.watch, gradprobe.Recorder])
@pytest.mark.parametrize("is_cleared", [False, True])
def test_an_old_gradient_counts_if_the_optimizer_will_apply_it(tool, is_cleared):
    model = nn.ModuleDict({"always": nn.Linear(4, 2), "once": nn.Linear(4, 2)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(action="ignore"), tool(model) as recorder:
        for called in (["always", "once"], ["always"]):
            if is_cleared:
                optimizer.zero_grad(set_to_none=False)
            sum(squares(model[name], X) for name in called).backward()
            total = total_norm(model)
            if tool is gradprobe.Recorder:
                recorder.step()
            optimizer.step()
    assert recorder.history.timeline()[1]["norm"] == pytest.approx(total)
    assert statuses(recorder.history)["once"] == "never called"
    expected = "never called" if is_cleared else "ok"
    assert statuses(recorder.history, "parameter")["once.weight"] == expected
