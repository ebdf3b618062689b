"""The right answers, from autograd.grad on an out-of-place twin in float64."""

import copy
import math
import sys
import warnings
from collections import Counter, defaultdict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

import gradprobe


class Net(nn.Module):
    """A model from a function ``forward(net, *inputs)`` and named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function, self.inplace = forward, True
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)

    def add(self, a, b):
        return a.add_(b) if self.inplace else a + b


def leaves(model):
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.MultiheadAttention) or not list(module.children()))
        and not name.endswith("self_attn.out_proj")
    ]


def truth(model, loss_of, *inputs, layers=None):
    twin = copy.deepcopy(model).double()
    outputs, calls = defaultdict(list), Counter()
    for module in twin.modules():
        if hasattr(module, "inplace"):
            module.inplace = False

    def watch(name):
        def hook(module, args, output):
            key = "output", name, calls[name]
            calls[name] += 1

            def separate(tensor):
                if isinstance(tensor, PackedSequence):  # opaque to an older pytree
                    return tensor._replace(data=separate(tensor.data))
                if tensor.requires_grad:
                    outputs[key].append(tensor := tensor.clone())
                return tensor

            return pytree.tree_map_only(
                (torch.Tensor, PackedSequence), separate, output
            )

        return hook

    for name in layers or leaves(twin):
        twin.get_submodule(name).register_forward_hook(watch(name))
    loss = loss_of(twin, *(x.double() if x.is_floating_point() else x for x in inputs))
    for name, parameter in twin.named_parameters():
        if parameter.requires_grad:
            outputs["parameter", name, 0] = [parameter]
    flat = [tensor for tensors in outputs.values() for tensor in tensors]
    grads = iter(torch.autograd.grad(loss, flat, allow_unused=True))
    found = {}
    for key, tensors in outputs.items():
        parts = [g.to_dense().norm() for _ in tensors if (g := next(grads)) is not None]
        if parts:
            found[key] = math.hypot(*parts)
    return found


def norms(history, step=0):
    return {
        (row["kind"], row["name"], row["call"]): row["norm"]
        for row in history.rows()
        if row["step"] == step and row["norm"] is not None
    }


def statuses(history, kind="output"):
    return {r["name"]: r["status"] for r in history.rows() if r["kind"] == kind}


def squares(model, *inputs):
    return model(*inputs).square().mean()


def close(expected, rel=2e-4):
    return pytest.approx(expected, rel=rel, abs=1e-6 * max(expected.values()))


def check(model, *inputs, loss_of=squares, layers=None, twin=None, **options):
    """Assert that both ways to record are right and change nothing. Return a Recorder's."""
    expected = truth(twin or model, loss_of, *inputs, layers=layers)
    bare, state = copy.deepcopy(model), torch.get_rng_state()
    watched = copy.deepcopy(model)
    (bare_loss := loss_of(bare, *inputs)).backward()
    after = torch.get_rng_state()
    for tool, each in [(gradprobe.watch, watched), (gradprobe.Recorder, model)]:
        torch.set_rng_state(state)
        with tool(each, **options) as recorder:
            (loss := loss_of(each, *inputs)).backward()
        assert norms(recorder.history) == close(expected), tool.__name__
        assert torch.equal(loss, bare_loss)
        assert torch.equal(torch.get_rng_state(), after)
        for ours, theirs in zip(each.parameters(), bare.parameters()):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)
    return recorder.history


def mlp():
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(8, 2))


def process_state():
    """Everything outside the model that recording may change."""
    import torch._dynamo

    homes = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    return {
        "hooks": [
            len(table)
            for home in homes
            for name, table in vars(home).items()
            if name.startswith("_global") and isinstance(table, dict)
        ],
        "stance": torch._dynamo.eval_frame._stance.stance,
        "functions": [torch.autograd.backward, torch.cond, torch.while_loop],
        "clearing": [nn.Module.zero_grad, torch.optim.Optimizer.zero_grad],
        "clipping": [dict(vars(nn.utils)), dict(vars(nn.utils.clip_grad))],
        "others": [torch.export.export, Join.__exit__, torch.utils.swap_tensors],
        "scaler": dict(vars(torch.amp.GradScaler)),
        "filters": [
            entry for entry in warnings.filters if "global hooks" in str(entry)
        ],
    }


def total_norm(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return nn.utils.get_total_norm(gradients).item()


def close_records(records, rel):
    """To compare with rows or a timeline, where text and numbers are mixed."""

    def near(value):
        return pytest.approx(value, rel, 1e-7) if isinstance(value, float) else value

    return [{name: near(value) for name, value in each.items()} for each in records]
