import runpy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradprobe

from .kit import Apply, around, check, only, regression, verdicts


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom.apply


def sine(error):
    return custom(torch.sin, lambda gradient, x: gradient * x.cos() * (1 + error))


@pytest.mark.parametrize("error", [1, 1e-3])
def test_a_wrong_derivative_is_named(error):
    model = around(
        nn.Sequential(nn.ReLU(inplace=True), Apply(sine(error)), nn.Dropout())
    )
    finding = only(check(model), "wrong-backward")
    assert finding.names == ["1.1"]
    assert "'Custom'" in finding.message
    assert "straight-through" in finding.message


@pytest.mark.parametrize(
    "function",
    [
        sine(0),
        lambda x: x.relu().abs().clamp(max=0.5),
        lambda x: F.max_pool1d(x.relu(), 3, stride=1, padding=1),
        lambda x: x.float().softmax(-1, dtype=torch.float32).bfloat16().to(x.dtype),
        lambda x: (x - x.amax(-1, keepdim=True).detach()).softmax(-1),
        lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
        nn.Dropout(),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    ],
)
def test_kinks_casts_and_dropout_are_no_fault(function):
    assert check(around(function)) == []


def test_a_kink_that_the_weights_sit_on_is_no_fault():
    twins = Apply(
        lambda x, a, b: x + (a(x) - b(x)).relu(), nn.Linear(8, 8), nn.Linear(8, 8)
    )
    twins.parts[1].load_state_dict(twins.parts[0].state_dict())
    assert "wrong-backward" not in [each.kind for each in check(around(twins))]


@pytest.mark.parametrize(
    "option", [{"padding_idx": 0}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}]
)
def test_an_embeddings_own_options_are_no_fault(option):
    table = nn.Embedding.from_pretrained(torch.randn(5, 8), freeze=False, **option)
    assert gradprobe.check(table, regression(torch.randint(5, (4, 6)))) == []


@pytest.mark.exhaustive
def test_very_many_kinks_are_no_fault():
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 1))
    assert check(model, 4, 256, 8) == []


def test_a_detach_inside_a_layer_is_named_with_its_line():
    finding = only(
        check(around(lambda x: x / x.std(-1, keepdim=True).detach())), "wrong-backward"
    )
    assert finding.names == ["1"]
    assert f"detach ({finding.line.file}:{finding.line.number})" in finding.message
    assert ".detach()" in finding.line.text


def test_a_hook_that_changes_the_gradient_is_found():
    model = around(nn.Tanh())
    model[1].register_full_backward_hook(lambda _, sent, __: (sent[0] / 2,))
    assert only(check(model), "wrong-backward").names == ["1"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x + (x.round() - x).detach(), "straight-through"),
        (custom(lambda x: (x > 0).float(), lambda g, x: g), "straight-through"),
        (custom(torch.clone, lambda g, x: -0.5 * g), "gradient reversal"),
        (nn.utils.spectral_norm(nn.Linear(8, 8)), "spectral"),
    ],
)
def test_what_is_done_on_purpose_is_a_note(function, words):
    finding = only(check(around(function)), "wrong-backward", "note")
    assert finding.names == ["1"]
    assert words in finding.message


def test_an_estimator_does_not_hide_a_fault_in_another_layer():
    rounding = Apply(lambda x: x + (x.round() - x).detach())
    findings = check(around(nn.Sequential(rounding, Apply(sine(1)))))
    assert [(each.severity, each.names) for each in findings] == [
        ("problem", ["1.1"]),
        ("note", ["1.0"]),
    ]


def test_in_the_loss_a_detached_target_is_a_note_and_a_wrong_function_a_problem():
    x, y = torch.randn(2, 4, 8)

    def bootstrapped(model):
        F.mse_loss(model(x), model(y).detach()).backward()

    def wrong(model):
        sine(1)(model(x)).sum().backward()

    only(gradprobe.check(nn.Linear(8, 2), bootstrapped), "wrong-backward", "note")
    assert (
        "the loss"
        in only(gradprobe.check(nn.Linear(8, 2), wrong), "wrong-backward").message
    )


def test_a_gradient_that_is_nan_is_named():
    finding = only(
        check(around(lambda x: torch.where(x > 0, x.sqrt(), x))), "wrong-backward"
    )
    assert finding.names == ["1"]
    assert "NaN" in finding.message


def test_a_fault_is_found_under_autocast_and_in_bfloat16():
    x = torch.randn(4, 8)

    def step(model):
        with torch.autocast("cpu"):
            regression(x)(model)

    for error, expected in [(0, []), (0.01, [("problem", "wrong-backward")])]:
        model = around(sine(error))
        assert verdicts(gradprobe.check(model, step)) == expected
        findings = gradprobe.check(model.bfloat16(), regression(x.bfloat16()))
        assert verdicts(findings) == expected


def test_code_that_stays_in_float32_is_not_judged():
    def in_numpy(x):
        return torch.from_numpy(x.detach().numpy().astype("float32") * 2).to(x.dtype)

    findings = check(around(custom(in_numpy, lambda gradient, x: 2 * gradient)))
    assert "float64" in only(findings, "not-checked", "note").message


# Steps in stages, and layers that keep something


def scaled_down(x):
    return x / x.norm(dim=-1, keepdim=True).detach()


def adversarial(model, inputs):
    inputs = inputs.clone().requires_grad_()
    model(inputs).square().mean().backward()
    model(inputs.detach() + 0.1 * inputs.grad.sign()).square().mean().backward()


def in_two_parts(model, inputs):
    hidden = model[:2](inputs)
    boundary = hidden.detach().requires_grad_()
    model[2](boundary).square().mean().backward()
    hidden.backward(boundary.grad)


@pytest.mark.parametrize("step", [adversarial, in_two_parts])
def test_a_step_that_reads_its_gradients_has_its_layers_tested(step):
    step = partial(step, inputs=torch.randn(4, 8))
    note = only(gradprobe.check(around(torch.tanh), step), "not-checked", "note")
    assert "reads .grad" in note.message
    assert only(gradprobe.check(around(scaled_down), step), "wrong-backward").names == [
        "1"
    ]


class Centred(nn.Module):
    """Subtracts a running mean, which it updates before or after it uses it."""

    def __init__(self, then, updates_first, holder):
        super().__init__()
        self.then = then
        self.updates_first = updates_first
        self.centre = holder(torch.zeros(8))

    def forward(self, x):
        before = self.centre.clone()
        self.centre.lerp_(x.detach().mean((0, 1)), 0.1)
        return self.then(x - (self.centre if self.updates_first else before))


@pytest.mark.parametrize(
    "holder", [nn.Buffer, partial(nn.Parameter, requires_grad=False)]
)
@pytest.mark.parametrize("updates_first", [False, True])
def test_a_running_estimate_neither_hides_a_fault_nor_takes_the_blame(
    updates_first, holder
):
    healthy = check(around(Centred(torch.tanh, updates_first, holder)))
    notes = [("note", "mixing"), ("note", "wrong-backward")] if updates_first else []
    assert verdicts(healthy) == notes
    fault, *_ = check(around(Centred(scaled_down, updates_first, holder)))
    assert (fault.severity, fault.kind) == ("problem", "wrong-backward")
    line = scaled_down.__code__.co_firstlineno + 1
    assert fault.line.file.endswith("test_backward.py")
    assert f"for detach ({fault.line.file}:{line})." in fault.message


@pytest.mark.parametrize(
    ("expression", "kind"),
    [
        ("x / x.norm(dim=-1, keepdim=True).detach()", "wrong-backward"),
        ("x * torch.rand_like(x)", "random-in-eval"),
    ],
)
@pytest.mark.parametrize(
    ("folder", "severity"), [("site-packages", "note"), ("project", "problem")]
)
def test_what_a_library_does_is_a_note(tmp_path, folder, severity, expression, kind):
    (path := tmp_path / folder / "zoo.py").parent.mkdir()
    path.write_text(f"import torch\ndef layer(x):\n    return {expression}")
    model = around(runpy.run_path(str(path))["layer"])
    assert "zoo.py:3" in only(check(model), kind, severity).message
