"""Rounding agrees, a fault differs at its own place, and the rest cannot be told."""

import copy
import dataclasses
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradprobe import compare

from .models import Images, LanguageModel, Text, WrongGelu, changed, convolutional

pytestmark = pytest.mark.usefixtures("seed")


@pytest.fixture
def model(seed):
    return LanguageModel()


@pytest.fixture
def text(seed):
    return Text()


@pytest.fixture
def images(seed):
    return Images()


def expect(result, agree, stage=None, name=None, words=""):
    assert (result.agree, result.stage) == (agree, stage), result
    assert name is None or result.names[0] == name, result
    assert words in str(result)


# Rounding


@pytest.mark.parametrize("trim", [False, True])
def test_accumulation_done_right_agrees(model, text, trim):
    result = compare((model, text.whole), (model, partial(text.accumulated, trim=trim)))
    expect(result, True, words="float32")
    assert 0 < result.difference < result.floor < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_agrees_even_with_dropout(text, reentrant):
    model = LanguageModel(dropout=0.2)
    other = changed(model, checkpoint_options={"use_reentrant": reentrant})
    expect(compare((model, text.whole), (other, text.whole)), True)


def test_a_gradient_that_is_only_rounding_is_not_judged_alone(model, text):
    other = changed(model, blocks__0__attention__by_hand=True)
    expect(compare((model, text.whole), (other, text.whole)), True)


def test_low_precision_agrees_with_full(model, text):
    result = compare((model, text.whole), (model, text.under_autocast))
    expect(result, True, words="bfloat16")
    assert result.difference > 1e-3
    half = copy.deepcopy(model).bfloat16()
    expect(compare((model, text.whole), (half, text.accumulated)), True)


def test_order_layout_and_float64_agree(images):
    model = convolutional()
    shuffled = images.step(torch.randperm(16))
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    expect(compare((model, images.step()), (other, shuffled)), True)
    expect(compare((model, images.step()), (other.double(), shuffled)), True)


def test_a_gradient_that_the_weights_have_no_say_in_agrees():
    x = torch.randn(512, 4)
    x -= x.mean(0)  # the weight's gradient is now only rounding
    model = nn.Linear(4, 1)

    def in_parts(model):
        for part in x.chunk(8):
            (model(part).sum() / 512).backward()

    expect(compare((model, lambda m: m(x).mean().backward()), (model, in_parts)), True)


def test_a_relu_that_flips_by_rounding_agrees():
    model = nn.Linear(2, 8)
    x = torch.randn(4, 2)
    with torch.no_grad():
        model.bias[0] -= model(x)[0, 0]  # this unit sits on the kink

    def step(shift):
        return lambda m: (m(x) + shift).relu().sum().backward()

    rounding = torch.finfo(torch.float32).eps * abs(model.bias[0].item())
    result = compare((model, step(-rounding)), (model, step(rounding)))
    expect(result, True)


def test_a_cast_inside_a_backward_pass_counts_as_precision(images):
    model = convolutional()
    other = copy.deepcopy(model)
    other[0].weight.register_hook(lambda gradient: gradient.half().float())
    result = compare((model, images.step()), (other, images.step()))
    expect(result, True, words="float16")


def test_sparse_gradients_are_compared(model, text):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    sparse = changed(model, tokens__sparse=True)
    expect(compare((model, text.whole), (sparse, text.accumulated)), True)
    expect(compare((sparse, text.whole), (sparse, text.accumulated)), True)
    scaled = changed(sparse)
    scaled.tokens.weight.register_hook(lambda gradient: 2 * gradient)
    result = compare((sparse, text.whole), (scaled, text.whole))
    expect(result, False, "backward", "tokens.weight")


# Faults


@pytest.mark.exhaustive
def test_a_small_fault_going_forward(model, text):
    other = changed(model, blocks__1__act=nn.GELU("tanh"))
    result = compare((model, text.whole), (other, text.accumulated))
    expect(result, False, "forward", "blocks.1.act", "approximate='tanh'")
    assert result.difference < 1e-3


def test_a_fault_between_layers_names_their_caller(model, text):
    other = changed(
        model, blocks__0__attention__by_hand=True, blocks__0__attention__scale=0.5
    )
    result = compare((model, text.whole), (other, text.whole))
    expect(result, False, "forward")
    assert result.names == ["blocks.0.attention.out", "blocks.0.attention"]


@pytest.mark.parametrize(
    "reentrant", [pytest.param(False, marks=pytest.mark.exhaustive), True]
)
def test_a_wrong_backward_pass_in_a_checkpoint(model, text, reentrant):
    options = {"use_reentrant": reentrant}
    other = changed(model, blocks__0__act=WrongGelu(), checkpoint_options=options)
    result = compare((model, text.whole), (other, text.accumulated))
    expect(result, False, "backward")
    assert result.names == ["blocks.0.act", "blocks.0.up"]


@pytest.mark.exhaustive
def test_a_wrong_backward_pass_under_autocast(model, text):
    other = changed(model, blocks__0__act=WrongGelu())
    result = compare((model, text.under_autocast), (other, text.under_autocast))
    expect(result, False, "backward", "blocks.0.act")


@pytest.mark.exhaustive
def test_a_wrong_backward_pass_under_a_loss_scale(model, text):
    def scaled(model):
        (1024 * text.loss(model)).backward()
        for parameter in model.parameters():
            parameter.grad /= 1024

    other = changed(model, blocks__0__act=WrongGelu())
    expect(
        compare((model, text.whole), (other, scaled)), False, "backward", "blocks.0.act"
    )


def test_a_mean_of_means_with_less_padding(model, text):
    wrong = partial(text.mean_of_means, trim=True)
    result = compare((model, text.whole), (model, wrong))
    expect(result, False, "loss", words="mean of means")
    assert result.factor is None


def test_a_mean_of_means_whose_losses_are_equal():
    model = nn.Linear(4, 8)
    x = torch.randn(8, 4)
    slopes = torch.randn(8, 8)

    def step(sizes, model):
        for part, slope in zip(x.split(sizes), slopes.split(sizes)):
            output = model(part)
            losses = 1 + (output - output.detach()) * slope  # each is exactly 1
            (losses.mean() / len(sizes)).backward()

    result = compare((model, partial(step, [8])), (model, partial(step, [6, 2])))
    expect(result, False, "loss", words="mean of means")


def test_layers_that_cannot_be_compared_are_not_passed_over(model, text):
    def step(length, model):
        hidden = model.blocks[0](model.tokens(text.tokens[:, :length]))
        model.head(hidden[:, :5]).square().mean().backward()

    other = changed(model, blocks__0__act=nn.ReLU())
    other.blocks[0].register_forward_hook(
        lambda _, args, x: x + x.mean(1, keepdim=True)
    )
    result = compare((model, partial(step, 5)), (other, partial(step, 10)))
    expect(result, False, "forward", words="could not be compared")
    assert "blocks.0.act" in result.names


def test_a_layer_that_is_called_in_pieces():
    model = nn.ModuleDict({"lstm": nn.LSTM(3, 4), "head": nn.Linear(4, 1)})
    x = torch.randn(8, 2, 3)

    def step(size, model):
        state = None
        outputs = []
        for piece in x.split(size):
            output, state = model.lstm(piece, state)
            state = [each.detach() for each in state]
            outputs.append(output)
        model.head(torch.cat(outputs)).square().mean().backward()

    result = compare((model, partial(step, 8)), (model, partial(step, 4)))
    expect(result, False, "backward")
    assert all(name.startswith("lstm.") for name in result.names)


def test_a_plain_factor(images):
    model = convolutional().eval()
    result = compare((model, images.step()), (model, images.step(parts=4, divisor=1)))
    expect(result, False, "loss", words="second is 4.00 times the first: is the loss")
    assert result.factor == pytest.approx(4)


def test_batch_norm_under_accumulation(images):
    model = convolutional()
    result = compare((model, images.step()), (model, images.step(parts=4)))
    expect(result, False, "forward", "1", "statistics of the batch")


def test_a_shared_layer_is_not_blamed_for_what_precedes_its_second_call(images):
    relu = nn.ReLU()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), relu, nn.AvgPool2d(2), relu, nn.Flatten())
    other = copy.deepcopy(model)
    other[2] = nn.MaxPool2d(2)
    expect(
        compare((model, images.step()), (other, images.step())), False, "forward", "2"
    )


def test_other_data(images):
    model = convolutional().eval()
    first = model, images.step(torch.arange(8))
    expect(compare(first, (model, images.step(torch.arange(8, 16)))), False, "data")
    fewer = compare(first, (model, images.step(torch.arange(6), parts=2)))
    expect(fewer, False, "data", words="8 rows of input in the first, and 6")


def test_other_weights_buffers_and_ties(model, text, images):
    other = changed(model, blocks__1__up=nn.Linear(16, 32))
    result = compare((model, text.whole), (other, text.whole))
    expect(result, False, "weights", "blocks.1.up.weight")

    untied = changed(model, head__weight=nn.Parameter(model.head.weight.detach()))
    result = compare((model, text.whole), (untied, text.whole))
    assert (result.stage, result.names) == ("weights", ["tokens.weight", "head.weight"])

    network = convolutional().eval()
    stale = changed(network, **{"1__running_mean": torch.ones(8)})
    result = compare((network, images.step()), (stale, images.step()))
    expect(result, False, "weights", "1.running_mean")


def test_a_cut_graph(images):
    model = convolutional()

    def cut(model):
        F.cross_entropy(model[4:](model[:4](images.x).detach()), images.y).backward()

    expect(compare((model, images.step()), (model, cut)), False, "backward", "3")


@pytest.mark.exhaustive
def test_a_fault_in_one_small_gradient(model, text):
    other = copy.deepcopy(model)
    other.blocks[0].attention.query.bias.register_hook(
        lambda gradient: gradient * 1.001
    )
    result = compare((model, text.whole), (other, text.whole))
    expect(result, False, "backward")
    assert result.names == ["blocks.0.attention.query.bias"]


@pytest.mark.exhaustive
def test_a_checkpoint_that_forgets_its_dropout_mask(text):
    model = LanguageModel(dropout=0.2)
    options = {"use_reentrant": True, "preserve_rng_state": False}
    other = changed(model, checkpoint_options=options)
    expect(compare((model, text.whole), (other, text.whole)), False, "backward")


@pytest.mark.exhaustive
def test_dropout_on_one_side(text):
    model = LanguageModel(dropout=0.2)
    result = compare((model, text.whole), (copy.deepcopy(model).eval(), text.whole))
    expect(result, False, "forward", "blocks.0.dropout", "training mode")


@pytest.mark.exhaustive
def test_seeding_inside_the_steps_hides_no_fault(model, text):
    def seeded(step, model):
        torch.manual_seed(99)
        step(model)

    sides = [
        (model, partial(seeded, step)) for step in (text.whole, text.mean_of_means)
    ]
    expect(compare(*sides), False, "loss")


def test_nan_on_one_side(model, text):
    other = copy.deepcopy(model)
    other.blocks[0].up.bias.register_hook(lambda gradient: gradient * torch.nan)
    result = compare((model, text.whole), (other, text.whole))
    expect(result, False, "backward", "blocks.0.up.bias", "Only the second")
    expect(compare((other, text.whole), (other, text.whole)), None)


# Cannot tell


@pytest.mark.parametrize("seeds_itself", [False, True])
@pytest.mark.exhaustive
def test_dropout_with_micro_batches(text, seeds_itself):
    def run(step, model):
        if seeds_itself:
            torch.manual_seed(99)
        step(model)

    model = LanguageModel(dropout=0.2)
    sides = [(model, partial(run, step)) for step in (text.whole, text.accumulated)]
    expect(compare(*sides), None, words="dropout")


def test_noise_that_is_drawn_for_each_micro_batch(images):
    def step(parts, model):
        for x in images.x.chunk(parts):
            shift = torch.rand(len(x), 1)
            noise = torch.randn(len(x), 5)
            (F.mse_loss(model(x), noise + shift) / parts).backward()

    model = convolutional().eval()
    result = compare((model, partial(step, 1)), (model, partial(step, 4)))
    expect(result, None, words="random numbers")


def test_a_step_that_takes_a_new_batch_each_time():
    generator = torch.Generator().manual_seed(0)

    def step(model):
        model(torch.randn(4, 3, generator=generator)).square().sum().backward()

    model = nn.Linear(3, 3)
    expect(compare((model, step), (model, step)), None, words="not repeatable")


def test_a_precision_too_low_to_see():
    layers = [nn.Linear(32, 32) for _ in range(12)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.6)
    model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
    x = torch.randn(8, 32)

    def step(dtype):
        return lambda model: model(x.to(dtype)).square().mean().backward()

    half = copy.deepcopy(model).bfloat16()
    result = compare((model, step(torch.float32)), (half, step(torch.bfloat16)))
    expect(result, None, words="precision is too low")


def test_zero_gradients_prove_nothing(model, text):
    def step(model):
        (0 * text.loss(model)).backward()

    expect(compare((model, step), (model, step)), None, words="zero")


def test_a_state_that_is_detached_between_chunks_is_no_fault_going_forward():
    model = nn.LSTM(4, 4, batch_first=True)
    inputs = torch.randn(3, 12, 4)

    def in_chunks(model, count):
        state = None
        outputs = []
        for chunk in inputs.chunk(count, dim=1):
            output, state = model(chunk, state)
            state = tuple(each.detach() for each in state)
            outputs.append(output)
        torch.cat(outputs, dim=1).square().mean().backward()

    sides = [(model, partial(in_chunks, count=count)) for count in (1, 3)]
    expect(compare(*sides), False, "backward")


def test_a_factor_with_equal_losses_is_not_put_on_the_loss(model, text):
    def clipped(model):
        text.whole(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    result = compare((model, text.whole), (model, clipped))
    expect(result, False, "backward", words="does one of them clip")


class Remembering(nn.Linear):
    """Subtracts the mean of all inputs so far."""

    def __init__(self):
        super().__init__(3, 3)
        self.seen = []

    def forward(self, x):
        self.seen.append(x)
        return super().forward(x - torch.cat(self.seen).sum() / 10)


def test_what_a_model_keeps_in_a_list_is_put_back():
    model = Remembering()
    x = torch.randn(4, 3)

    def step(model):
        model(x).square().sum().backward()

    expect(compare((model, step), (model, step)), True, words="identical")
    assert model.seen == []


class Noisy(nn.Linear):
    def __init__(self, generator, draw):
        super().__init__(3, 3)
        self.generator = generator
        self.draw = draw

    def forward(self, x):
        noise = [float(self.draw(self.generator)) for _ in x]
        return super().forward(x) + torch.tensor(noise)[:, None]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
        (lambda: random.Random(0), lambda generator: generator.random()),
        (lambda: np.random.default_rng(0), lambda generator: generator.random()),
        (lambda: np.random.RandomState(0), lambda generator: generator.random()),
    ],
)
def test_a_models_own_generator_counts_like_a_global_one(make, draw):
    model = Noisy(make(), draw)
    x = torch.randn(4, 3)

    def step_on(batch):
        return lambda model: model(batch).square().sum().backward()

    expect(compare((model, step_on(x)), (model, step_on(x))), True, words="identical")
    # The rows get each other's noise, which is no fault of either step.
    result = compare((model, step_on(x)), (model, step_on(x.flip(0))))
    expect(result, None, words="random numbers")
    assert draw(model.generator) == draw(make())


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor


class Boxing(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return Output(self.factor * super().forward(x))


class Unboxing(nn.Linear):
    def forward(self, output):
        return super().forward(output.hidden)


def test_a_fault_is_placed_in_a_layer_that_returns_a_dataclass():
    model = nn.Sequential(Boxing(3, 3), Unboxing(3, 3))
    other = copy.deepcopy(model)
    other[0].factor = 1.5
    x = torch.randn(4, 3)

    def step(model):
        model(x).square().sum().backward()

    result = compare((model, step), (other, step))
    assert (result.agree, result.stage, result.names[0]) == (False, "forward", "0")
