"""Recording changes nothing, leaves nothing, and explains its misuse."""

import contextlib
import copy
import gc
import io
import weakref
from collections import UserDict

import pytest
import torch
from torch import nn

from gradprobe import Recorder, watch

from .oracle import mlp, process_state, squares, total_norm


def hooks(*owners):
    parts = [
        m for o in owners for m in (o.modules() if isinstance(o, nn.Module) else [o])
    ]
    tables = [v for part in parts for k, v in vars(part).items() if "hooks" in k]
    return sum(len(table) for table in tables if table)


@pytest.mark.parametrize("every", [1, 3])
def test_training_and_validation_are_bit_identical(every):
    def run(record):
        torch.manual_seed(0)
        block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoder(block, 2))
        optimizer, seen = torch.optim.Adam(model.parameters()), []
        recorder = Recorder(model, optimizer=optimizer, every=every)
        with recorder if record else contextlib.nullcontext():
            for _ in range(5):
                optimizer.zero_grad()
                (loss := model.train()(torch.randn(3, 5, 4))[..., 0].sum()).backward()
                if record:
                    recorder.step()
                optimizer.step()
                with torch.no_grad():
                    seen += [loss, model.eval()(torch.randn(3, 5, 4))]
        return [*seen, *model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, run(True), run(False)))


@pytest.mark.parametrize("failure", [None, "forward", "validation", "interrupt"])
def test_nothing_outlives_the_block(failure):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    before = process_state()
    with (
        contextlib.suppress(RuntimeError, KeyboardInterrupt),
        Recorder(model, optimizer=optimizer) as recorder,
    ):
        squares(model, torch.randn(5, 4)).backward()
        recorder.step()
        late = squares(model, torch.randn(5, 3, 4))
        assert process_state() != before
        if failure == "interrupt":
            raise KeyboardInterrupt
        with torch.set_grad_enabled(failure != "validation"):
            model(torch.randn(5, 7 if failure else 4))
    assert hooks(model, optimizer) == 0 and process_state() == before
    late.backward()
    assert recorder.history.steps == [0]
    weight = weakref.ref(model[0].weight)
    del model, optimizer, late
    gc.collect()
    assert weight() is None


def test_the_model_is_freed_without_the_garbage_collector():
    with Recorder(model := mlp()):
        squares(model, torch.randn(5, 4)).backward()
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


def test_no_activation_is_held_inside_the_block():
    model, outputs = mlp().insert(3, nn.Identity()), []
    for layer in model:
        layer.register_forward_hook(
            lambda module, args, out: outputs.append(weakref.ref(out.untyped_storage()))
        )
    with Recorder(model):
        squares(model, torch.randn(5, 3, 4)).backward()
        assert [output() for output in outputs] == [None] * 6


def test_copies_made_inside_the_block_are_inert():
    model, file, x = mlp(), io.BytesIO(), torch.randn(5, 4)
    with Recorder(model) as recorder:
        torch.save(model, file)
        twins = (
            copy.deepcopy(model),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        )
        for each in (*twins, copy.deepcopy(twins[1]), model):
            squares(each, x).backward()
    assert b"gradprobe" not in file.getvalue() and not hooks(*twins)
    model.zero_grad()
    with Recorder(model) as alone:
        squares(model, x).backward()
    assert recorder.history.rows() == alone.history.rows()


def test_a_layer_with_its_own_copying_is_copied_clean():
    model = nn.ModuleList(
        [nn.LSTM(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))]
    )
    before = hooks(model)
    with Recorder(model):
        model[1](torch.ones(2)).sum().backward()
        assert hooks(copy.deepcopy(model)) == before


def test_a_frozen_transformer_keeps_its_fused_path():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(block.eval().requires_grad_(False), nn.Linear(8, 1))
    bare = model(x := torch.randn(3, 5, 8))
    with Recorder(model):
        (output := model(x)).sum().backward()
    assert torch.equal(output, bare)


def test_two_recorders_can_overlap():
    model, before = mlp(), process_state()
    with Recorder(model, every=2) as one, Recorder(model, every=3) as other:
        for _ in range(7):
            model.zero_grad()
            squares(model, torch.randn(5, 4)).backward()
            one.step()
            other.step()
    assert one.history.latest() == other.history.latest() != {} and not hooks(model)
    assert process_state() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": lambda x: x}, "nn.Module, not function"),
        ({"include": "blocks.*"}, r"'blocks.\*' matches no module.*'0', '1'"),
        ({"include": ["0", nn.Conv2d]}, "Conv2d.* matches no module"),
        ({"include": []}, "patterns or types"),
        ({"include": nn.ReLU()}, "patterns or types"),
        ({"every": 0}, "every must be.*not 0"),
        ({"every": 1.5}, "every must be"),
        ({"optimizer": "adam"}, "Optimizer, not str"),
        ({"scaler": 1024}, "GradScaler, not int"),
        ({"model": nn.DataParallel(nn.ReLU())}, "DataParallel is not supported"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Recorder(**{"model": mlp()} | options)


def test_entering_twice_and_stepping_outside():
    recorder = Recorder(model := mlp())
    with pytest.raises(RuntimeError, match="inside"):
        recorder.step()
    with recorder:
        with pytest.raises(RuntimeError, match="already entered"):
            recorder.__enter__()
        squares(model, torch.randn(5, 4)).backward()
    assert recorder.history.steps == [0]
    with pytest.raises(RuntimeError, match="inside"):
        recorder.step()


@pytest.mark.parametrize("forward", [False, True])
def test_no_backward_ever_seen(forward):
    with pytest.warns(UserWarning, match="No backward pass"), Recorder(model := mlp()):
        if forward:
            model(torch.randn(5, 4))


class Stage(nn.Linear):
    """Adds its result to the batch that it is given."""

    def forward(self, batch):
        batch[f"hidden {len(batch)}"] = super().forward(batch["x"])
        return batch


@pytest.mark.parametrize("container", [dict, UserDict])
def test_a_container_that_the_loop_also_holds_is_not_copied(container):
    model = nn.Sequential(Stage(4, 4), Stage(4, 4), Stage(4, 4))
    batch = container(x=torch.randn(3, 4))
    with Recorder(model) as recorder:
        assert model(batch) is batch
        sum(batch[f"hidden {number}"].sum() for number in (1, 2, 3)).backward()
    rows = [row for row in recorder.history.rows() if row["kind"] == "output"]
    # Each stage returns one more tensor of 12 elements, whose gradients are all 1.
    assert [row["norm"] ** 2 for row in rows] == pytest.approx([12, 24, 36])


class Twice(nn.Module):
    def forward(self, x):
        features = [x]
        return features, features


def test_a_container_that_is_returned_twice_counts_once():
    model = nn.Sequential(nn.Linear(4, 4), Twice())
    with Recorder(model) as recorder:
        first, second = model(torch.randn(3, 4))
        first[0].sum().backward()
    assert first is second
    rows = [row for row in recorder.history.rows() if row["kind"] == "output"]
    assert [row["norm"] ** 2 for row in rows] == pytest.approx([12, 12])


def test_a_leaf_in_a_container_stays_a_leaf():
    model = Stage(4, 4)
    batch = {"x": torch.randn(3, 4, requires_grad=True)}
    with Recorder(model) as recorder:
        model(batch)["hidden 1"].sum().backward()
    assert batch["x"].grad is not None
    rows = [row for row in recorder.history.rows() if row["kind"] == "output"]
    assert [row["status"] for row in rows] == ["could not be observed"]


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("swapping")
def test_a_conversion_may_swap_the_gradients_in_the_block_and_after_it():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    totals = []
    with watch(model) as watcher:
        for dtype in [torch.float32, torch.float64, torch.float32]:
            model.to(dtype)
            optimizer.zero_grad(set_to_none=False)
            squares(model, torch.randn(3, 4, dtype=dtype)).backward()
            totals.append(total_norm(model))
            optimizer.step()
    model.double()
    found = [step.norm for step in watcher.history.all_steps]
    assert found == pytest.approx(totals, rel=1e-5)
