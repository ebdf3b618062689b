import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradprobe

from .kit import Apply, around, check, only, regression


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, **options)


def lstm(**options):
    return Apply(lambda x, layer: layer(x)[0], nn.LSTM(8, 8, **options))


@pytest.mark.parametrize("shape", [(4, 6, 8), (2, 2, 8), (8, 8, 8), (3, 6, 8)])
def test_a_forgotten_batch_first_is_named_at_any_shape(shape):
    assert check(around(encoder(batch_first=True)), *shape) == []
    finding = only(check(around(encoder()), *shape), "mixing")
    assert finding.names == ["1.self_attn"]
    assert "batch_first" in finding.message


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda x: x.softmax(dim=0), "softmax"),
        (lambda x: x - x.mean(), "mean"),
        (lambda x: x / x.abs().max(), "div"),
        (lambda x: x.flip(0), "flip"),
        (lambda x: x + x.roll(2, 0), "roll"),
        (lambda x: x + 1e-6 * x.flip(0), "flip"),
        (lambda x: x.view(6, 4, 8).transpose(0, 1), "view"),
    ],
)
def test_the_operation_that_mixes_is_named_with_its_line(function, operation):
    finding = only(check(around(function)), "mixing")
    assert finding.names == ["1"]
    line = function.__code__.co_firstlineno
    assert finding.line.file.endswith("test_mixing.py")
    assert finding.line.number == line
    assert f"at {operation} ({finding.line.file}:{line})" in finding.message
    assert f'"{operation}"),' in str(finding)  # the line's own text


def test_a_path_that_autograd_cannot_see_is_found():
    findings = check(around(lambda x: x - x.mean(0).detach()))
    assert "mixing" in [each.kind for each in findings]


def test_a_branch_that_starts_at_zero_hides_nothing():
    gate = nn.Linear(8, 8)
    nn.init.zeros_(gate.weight)
    only(check(around(Apply(lambda x, gate: x + gate(x.flip(0)), gate))), "mixing")
    assert not gate.weight.any()


def test_a_mask_that_is_repeated_in_the_wrong_order_is_found():
    def attend(x, hidden, attention):
        return attention(x, x, x, attn_mask=hidden.repeat(2, 1, 1))[0]

    hidden = (torch.rand(4, 6, 6) < 0.5) & ~torch.eye(6, dtype=torch.bool)
    model = Apply(attend, nn.MultiheadAttention(8, 2, batch_first=True))
    only(gradprobe.check(model, regression(torch.randn(4, 6, 8), hidden)), "mixing")


@pytest.mark.parametrize("keeps_statistics", [True, False])
def test_batch_norm_is_no_fault_and_hides_none(keeps_statistics):
    norm = nn.BatchNorm1d(6, track_running_stats=keeps_statistics)
    assert check(around(norm)) == []
    both = nn.Sequential(norm, Apply(lambda x: x.softmax(0)))
    assert only(check(around(both)), "mixing").names == ["1.1"]


def test_mixing_that_stops_in_eval_is_a_note():
    layer = Apply(lambda x: x - x.mean(0) if layer.training else x)
    only(check(around(layer)), "mixing", "note")


def test_pairs_may_be_scored_in_the_loss_or_in_the_model():
    x, y = torch.randn(2, 4, 8)

    def in_loss(model):
        F.cross_entropy(model(x) @ model(y).T, torch.arange(4)).backward()

    def in_model(model):
        F.cross_entropy(model(x, y), torch.arange(4)).backward()

    assert gradprobe.check(nn.Linear(8, 4), in_loss) == []
    model = Apply(lambda x, y, tower: tower(x) @ tower(y).T, nn.Linear(8, 5))
    assert gradprobe.check(model, in_model) == []


def test_a_softmax_over_the_batch_in_the_step_is_found():
    x = torch.randn(4, 8)

    def step(model):
        F.nll_loss(model(x).log_softmax(dim=0), torch.arange(4)).backward()

    finding = only(gradprobe.check(nn.Linear(8, 4), step), "mixing")
    assert "in the step, at log_softmax" in finding.message


def test_experts_that_round_differently_do_not_mix():
    def route(x, router, *experts):
        weights, chosen = router(x).softmax(-1).max(-1)
        output = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            output[chosen == number] = expert(x[chosen == number])
        return output * weights[..., None]

    experts = [nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(2)]
    assert check(around(Apply(route, nn.Linear(8, 2), *experts))) == []


def test_the_nodes_of_a_graph_get_a_note():
    def spread(x, edges, layer):
        return layer(x.index_add(0, edges[0], x[edges[1]]))

    step = regression(torch.randn(5, 8), torch.tensor([[0, 1, 2], [1, 2, 3]]))
    only(gradprobe.check(Apply(spread, nn.Linear(8, 2)), step), "mixing", "note")


def test_time_first_is_recognized_by_the_output_or_the_strides():
    assert check(nn.Sequential(lstm(), Apply(lambda x: x[-1]))) == []
    transposed = regression(torch.randn(4, 6, 8).transpose(0, 1))
    assert gradprobe.check(lstm(), transposed) == []
    only(gradprobe.check(lstm(batch_first=True), transposed), "mixing")


def test_where_nothing_shows_the_batch_axis_both_readings_are_given():
    assert "pass batch_dim=1" in only(check(lstm()), "mixing").message
    assert check(lstm(), batch_dim=1) == []
    assert "batch_dim" not in only(check(lstm(), batch_dim=0), "mixing").message


def test_a_step_may_call_parts_or_forward_or_get_only_a_loss():
    x = torch.randn(4, 6, 8)
    model = around(encoder())
    steps = [
        lambda model: model[2](model[1](model[0](x))).square().sum().backward(),
        lambda model: model.forward(x).square().sum().backward(),
    ]
    for step in steps:
        assert only(gradprobe.check(model, step), "mixing").names == ["1.self_attn"]
    only(check(Apply(lambda x, inner: inner(x).square().mean(), model)), "mixing")


def test_one_example_cannot_be_checked():
    finding = only(check(around(encoder()), 1, 6, 8), "not-checked", "note")
    assert "two examples" in finding.message


class ScaledByPeak(nn.Module):
    def __init__(self, keeps_peak):
        super().__init__()
        self.keeps_peak = keeps_peak
        self.kept = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        peak = x.abs().amax()
        self.kept += peak.detach() if self.keeps_peak else 1
        return x / peak


@pytest.mark.parametrize(
    ("keeps_peak", "severity"), [(True, "note"), (False, "problem")]
)
def test_a_layer_that_keeps_statistics_of_the_batch_is_a_note(keeps_peak, severity):
    assert only(check(around(ScaledByPeak(keeps_peak))), "mixing", severity).names == [
        "1"
    ]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_reader_of_untraced_code_is_not_blamed_for_it():
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has dropped TorchScript")
    script = torch.jit.CompilationUnit("def mix(x):\n    return x.softmax(0)\n")
    finding = only(check(around(lambda x: 2 * script.mix(x))), "mixing")
    assert "cannot be traced" in finding.message
    assert finding.line is None
