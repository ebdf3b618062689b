import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import gradprobe

from .kit import Apply, around, check, only


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.1),
        lambda x: nn.Dropout(0.1)(x),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
        lambda x: x + 1e-5 * torch.randn_like(x),
        lambda x: x * (2 if random.random() < 0.5 else 1),
        lambda x: x + np.random.rand(),
    ],
)
def test_a_layer_that_ignores_eval_is_named(function):
    assert only(check(around(function)), "random-in-eval").names == ["1"]


def test_a_layers_own_generator_is_seen_and_put_back():
    layer = Apply(lambda x: x + layer.numbers.random())
    layer.numbers = np.random.default_rng(0)
    only(check(around(layer)), "random-in-eval")
    assert layer.numbers.random() == np.random.default_rng(0).random()


def test_a_vae_gets_a_note():
    model = around(lambda x: x + torch.randn_like(x) * x.exp())
    only(check(model), "random-in-eval", "note")


def test_the_step_may_add_noise_and_switch_to_training():
    x = torch.randn(4, 8)

    def step(model):
        model.train()
        model(x + torch.randn_like(x)).square().sum().backward()

    assert gradprobe.check(around(nn.Dropout()), step) == []


@pytest.mark.parametrize(
    ("sample", "operation"),
    [
        (lambda x: Normal(x, x.exp()).rsample(), "normal"),
        (lambda x: x + x.exp() * torch.empty_like(x).normal_(), "normal"),
        (
            lambda x: MultivariateNormal(x, scale_tril=x.exp().diag_embed()).rsample(),
            "normal",
        ),
        (F.gumbel_softmax, "gumbel_softmax"),
    ],
)
def test_sampling_from_the_models_own_distribution_is_a_note(sample, operation):
    note = only(check(around(sample)), "random-in-eval", "note")
    assert f"at {operation} (" in note.message


def test_a_state_that_is_not_put_back_is_not_called_random():
    calls = itertools.count()
    findings = check(around(lambda x: x + next(calls)))
    assert {finding.kind for finding in findings} == {"not-checked"}
    assert any("random in eval()" in finding.message for finding in findings)
