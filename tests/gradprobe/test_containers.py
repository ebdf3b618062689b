"""Watching, checking and comparing look into the same containers."""

import dataclasses
from collections import ChainMap, OrderedDict, UserDict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from torch import nn

import gradprobe
from gradprobe.data.evidence.fingerprints import Fingerprint
from gradprobe.inspection.containers import each_tensor, map_tensors, tensors_in

Pair = namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@pytest.mark.parametrize(
    "make",
    [
        lambda first, second: (first, second),
        lambda first, second: [first, [second]],
        lambda first, second: OrderedDict(first=first, second=second),
        lambda first, second: UserDict(first=first, second=second),
        lambda first, second: ChainMap({"first": first}, {"second": second}),
        lambda first, second: MappingProxyType({"first": first, "second": second}),
        Pair,
        Frozen,
    ],
)
def test_tensors_are_replaced_in_a_copy(make):
    one = torch.ones(1)
    container = make(one, one)
    doubled = map_tensors(container, lambda tensor: 2 * tensor)
    assert type(doubled) is type(container)
    assert [each.item() for each in each_tensor(doubled)] == [2, 2]
    assert [each.item() for each in tensors_in(container)] == [1]
    assert map_tensors(container, lambda tensor: tensor) is container


def test_a_container_may_hold_itself():
    batch = {"x": torch.ones(1)}
    batch["batch"] = batch
    assert len(list(each_tensor(batch))) == 1
    assert map_tensors(batch, torch.neg)["x"] == -1


class Settings(Mapping):
    """Like a configuration with a value that was never filled in."""

    def __iter__(self):
        return iter(["missing"])

    def __len__(self):
        return 1

    def __getitem__(self, key):
        raise LookupError(key)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, batch, settings):
        return self.layer(batch["x"])


def test_a_tokenizers_batch_is_read_and_a_lazy_mapping_is_not():
    model = Model()
    batch = UserDict(x=torch.randn(5, 3))

    def step(model, factor=1):
        (factor * model(batch, Settings())).square().sum().backward()

    assert gradprobe.check(model, step) == []
    result = gradprobe.compare((model, step), (model, lambda model: step(model, 2)))
    assert (result.agree, result.stage) == (False, "loss")
    with gradprobe.watch(model) as watcher:
        step(model)
    assert watcher.history.all_steps[0].event(Fingerprint).batch.rows == 5


class Cache:
    value = None


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.cache = Cache()

    def forward(self, x):
        self.cache.value = super().forward(x)
        return super().forward(x), self.cache


def test_the_norm_leaves_out_a_tensor_in_an_object_of_another_class():
    model = Caching()
    with gradprobe.Recorder(model) as recorder:
        output, cache = model(torch.randn(3, 3))
        (output.sum() + cache.value.sum()).backward()
    (row,) = [row for row in recorder.history.rows() if row["kind"] == "output"]
    assert row["norm"] == pytest.approx(3)  # of nine ones, and not of eighteen


def test_check_does_not_put_back_an_object_of_another_class():
    model = Caching()
    x = torch.randn(4, 3)
    gradprobe.check(model, lambda model: model(x)[0].square().sum().backward())
    assert model.cache.value.dtype == torch.float64
