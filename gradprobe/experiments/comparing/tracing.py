"""Notes what goes into and out of each layer, in sums that micro-batches add up to."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...inspection.containers import each_tensor
from ...inspection.formats import has_rows
from ..chance import RandomState
from .side import Observer

FEATURES = 16
MOST_OUTPUTS = 4  # of one layer


class Site(NamedTuple):
    layer: str
    #: Counts the layer's calls within one forward pass.
    call: int
    #: Which of the tensors that it returned, or None for its first input.
    output: int | None


@dataclass
class Pool:
    """The sum of many rows' features, which their order does not change."""

    total: np.ndarray = field(default_factory=lambda: np.zeros(2 * FEATURES))
    rows: int = 0

    def add(self, features: Tensor) -> None:
        self.total += features.numpy(force=True).sum(0, np.float64)
        self.rows += len(features)

    @property
    def mean(self) -> np.ndarray:
        return self.total / max(1, self.rows)


@dataclass
class Record:
    """What one run showed at one site."""

    width: int
    shapes: set[torch.Size] = field(default_factory=set)
    values: Pool = field(default_factory=Pool)
    #: The values of the rows that got a gradient, which leaves padding out.
    live_values: Pool = field(default_factory=Pool)
    gradients: Pool = field(default_factory=Pool)
    requires_grad: bool = False
    #: The site that this very tensor was first seen at, if any.
    source: Site | None = None
    #: Whether random numbers were drawn since the site before.
    follows_draw: bool = False


class Trace(Observer):
    def __init__(self, layers: Mapping[str, nn.Module], generators: list[Any]) -> None:
        self.layers = layers
        self.generators = generators
        #: In forward order.
        self.records: dict[Site, Record] = {}
        #: The first dimension of the model's input, summed over its calls.
        self.examples = 0
        self.backward_passes = 0
        self.loss_follows_draw = False
        self.drew_ahead = False
        self.has_drawn = False

        self.cleanup = ExitStack()
        self.running: list[int] = []
        self.calls: Counter[str] = Counter()
        self.sources: dict[object, Site] = {}
        self.in_backward = False
        self.random_state = RandomState(generators)
        #: As it was when the first layer was called.
        self.entry_state: RandomState | None = None

    @contextmanager
    def during_step(self) -> Iterator[None]:
        self.random_state = RandomState(self.generators)
        with self.cleanup:
            for name, layer in self.layers.items():
                if not isinstance(layer, torch.jit.ScriptModule):
                    self.hook(name, layer)
            yield
        self.sources.clear()

    def hook(self, name: str, layer: nn.Module) -> None:
        before = partial(self.before_call, name)
        after = partial(self.after_call, name)
        enter = self.cleanup.enter_context
        enter(layer.register_forward_pre_hook(before, with_kwargs=True))
        # A checkpoint ends its repeat early, by an exception.
        enter(layer.register_forward_hook(after, always_call=True))

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        self.backward_passes += 1
        self.loss_follows_draw |= self.drew()
        self.sources.clear()
        self.in_backward = True
        yield
        self.in_backward = False
        self.calls.clear()
        self.random_state = RandomState(self.generators)

    def before_call(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        is_root = name == next(iter(self.layers))
        if not self.running and (is_root or self.in_backward):
            self.calls.clear()
        if self.entry_state is None:
            self.drew_ahead = self.drew()
            self.entry_state = self.random_state
        site = Site(name, self.calls[name], None)
        self.running.append(site.call)
        self.calls[name] += 1
        for tensor in activations_in([args, kwargs])[:1]:
            self.read(site, tensor)
            if site == next(iter(self.records)) and not self.in_backward:
                self.examples += len(tensor)

    def after_call(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        call = self.running.pop()
        for position, tensor in enumerate(activations_in(output)[:MOST_OUTPUTS]):
            self.read(Site(name, call, position), tensor)

    def read(self, site: Site, tensor: Tensor) -> None:
        features = features_of(tensor)
        record = self.records.setdefault(site, Record(as_rows(tensor).shape[1]))
        record.requires_grad |= tensor.requires_grad
        if not self.in_backward:  # else a checkpoint is repeating it
            record.values.add(features)
            record.shapes.add(tensor.shape)
            record.follows_draw |= self.drew()
            if tensor.grad_fn is not None:
                origin = get_gradient_edge(tensor)[:2]  # its node, and which result
                record.source = self.sources.setdefault(origin, site)
        if tensor.requires_grad:
            hook = partial(read_gradient, record, features)
            self.cleanup.enter_context(tensor.register_hook(hook))

    def drew(self) -> bool:
        before, self.random_state = self.random_state, RandomState(self.generators)
        has_changed = before != self.random_state
        self.has_drawn |= has_changed
        return has_changed


def read_gradient(record: Record, values: Tensor, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    gradient = gradient.to_dense()
    record.gradients.add(features_of(gradient))
    record.live_values.add(values[as_rows(gradient).ne(0).any(1)])


def activations_in(value: Any) -> list[Tensor]:
    """A scalar is taken for a loss, and left out."""
    return list(filter(has_rows, each_tensor(value)))


def as_rows(tensor: Tensor) -> Tensor:
    """Any dimension but the last may be the batch's."""
    return tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def features_of(tensor: Tensor) -> Tensor:
    """Random projections of each row, and then of its absolute values.

    BatchNorm's output has the same sum for any batch, but not the same absolute sum.
    """
    rows = as_rows(tensor)
    rows = rows.real + rows.imag if rows.is_complex() else rows
    rows = rows if rows.dtype == torch.float64 else rows.float()
    directions = random_directions(rows.shape[1]).to(rows)
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cat([rows @ directions, rows.abs() @ directions], dim=1)


@lru_cache(maxsize=32)
def random_directions(width: int) -> Tensor:
    generator = np.random.default_rng(width)
    return torch.from_numpy(generator.standard_normal((width, FEATURES), np.float32))
