"""Whatever a step changes is put back."""

import copy
import dataclasses
import random
from collections import OrderedDict, UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gradprobe.experiments.state import preserved


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("cache", None)
        self.register_buffer("positions", torch.arange(3).expand(2, -1))
        self.calls = 0
        self.unregistered = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.unregistered += 1
        self.total = self.total + x.sum(0)
        self.cache = x
        self.register_buffer("late", x)
        return self.layers(x)


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_everything_is_put_back_after_an_exception():
    model = Stateful()
    model.layers(torch.randn(4, 3)).square().sum().backward()
    model.layers[2].eval()
    before = copy.deepcopy(model.state_dict())
    gradients = [(p.grad, p.grad.clone(), p.data_ptr()) for p in model.parameters()]
    with pytest.raises(KeyError), preserved(model, model):
        drawn = draw()
        model.train().double()
        model(torch.randn(4, 3).double()).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.requires_grad_(False)
        raise KeyError
    assert draw() == drawn
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for parameter, (gradient, values, address) in zip(model.parameters(), gradients):
        assert parameter.grad is gradient and torch.equal(gradient, values)
        assert parameter.requires_grad and parameter.data_ptr() == address
    assert [layer.training for layer in model.layers] == [True, True, False]
    assert (model.calls, model.unregistered, model.cache) == (0, 0, None)
    assert not hasattr(model, "late")


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_each_run_starts_alike(is_scripted):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    if is_scripted:
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has dropped it")
        model = torch.jit.script(model)
    results = []
    with preserved(model) as state:
        for _ in range(2):
            state.restore()
            model(torch.randn(8, 3)).square().sum().backward()
            results.append(next(model.parameters()).grad)
    assert results[0] is not results[1] and torch.equal(*results)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_graph_from_before_can_still_be_used():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    loss = model(torch.randn(4, 3)).sum()
    with preserved(model):
        pass
    loss.backward()
    assert model[0].weight.grad is not None


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="LazyLinear with no weights yet"):
        preserved(nn.LazyLinear(2)).__enter__()


class Recent(OrderedDict):
    """A cache that needs an argument, and that reorders itself when it is read."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def __getitem__(self, key):
        self.move_to_end(key)
        return super().__getitem__(key)


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


def test_a_containers_own_methods_are_not_used():
    model = nn.Linear(2, 2)
    model.settings = FrozenDict(depth=2)
    model.cache = Recent(3)
    model.cache.update(a=1, b=2)
    with preserved(model):
        model.cache["c"] = model.cache["a"]
    assert list(model.cache.items()) == [("a", 1), ("b", 2)]


@dataclasses.dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: {"key": value},
        lambda value: ([value],),
        lambda value: deque([value]),
        lambda value: UserDict(key=value),
        lambda value: SimpleNamespace(key=value),
        Record,
    ],
)
def test_what_lies_deep_in_an_attribute_is_put_back(wrap):
    tensor = torch.zeros(2)
    array = np.zeros(2)
    seen = [1]
    generator = random.Random(0)
    temperature = torch.ones((), requires_grad=True)
    model = nn.Linear(2, 2)
    model.memory = wrap([tensor, array, seen, generator, temperature])
    with preserved(model):
        tensor += 1
        array += 1
        seen.append(seen)
        drawn = generator.random()
        temperature.square().backward()
    assert (tensor.tolist(), array.tolist(), seen) == ([0, 0], [0, 0], [1])
    assert generator.random() == drawn
    assert temperature.grad is None


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_table_from_a_read_only_file_is_not_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(4.0))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    model = nn.Linear(2, 2)
    model.tables = [table, torch.from_numpy(table)]
    with preserved(model):
        pass
    assert model.tables[1].tolist() == [0, 1, 2, 3]
