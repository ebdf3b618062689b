"""The share of a layer's units that pass no gradient for any example.

A unit is a feature or a channel. An activation function's unit is dead if its slope is
next to nothing everywhere. That of a layer with weights is dead if its gradient is
zero everywhere, which also shows an activation that is a plain function call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data import Key
from ..measuring.extents import is_readable
from ..measuring.norms import elements
from ..passes import Call
from .base import Meter, Observed

CHANNELS_FIRST = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
FEATURES_LAST = nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm
# Beyond these outputs, the slope is under a hundredth of its largest.
TANH_EDGE = 0.995
SIGMOID_EDGE = 0.4975

#: For each activation function, a number that is above 0 where a gradient passes.
MARGINS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    nn.ReLU: lambda module, output: output,
    nn.Hardtanh: lambda module, output: torch.minimum(
        output - module.min_val, module.max_val - output
    ),
    nn.Tanh: lambda module, output: TANH_EDGE - output.abs(),
    nn.Sigmoid: lambda module, output: SIGMOID_EDGE - (output - 0.5).abs(),
}


@dataclass
class Units:
    """Where the units are in a layer's output, and which of them passed nothing."""

    shape: torch.Size
    axis: int
    dead: np.ndarray | None = None

    def note_margins(self, margins: np.ndarray) -> None:
        self.dead = margins <= 0  # a NaN is not dead

    def largest_of_each(self, tensor: Tensor) -> Tensor:
        others = [axis for axis in range(tensor.dim()) if axis != self.axis]
        return tensor.amax(others) if others else tensor


class DeadUnits(Meter):
    column = "dead"

    def start(self) -> None:
        self.latest: Units | None = None

    def read_output(self, call: Call, args: tuple, output: Any) -> Units | None:
        if not has_units(output):
            return None
        module = call.part.module
        for kind, margin in MARGINS.items():
            if isinstance(module, kind):
                units = Units(output.shape, self.inherited_axis(output))
                self.find_dead(units, elements(output), partial(margin, module))
                return units
        axis = unit_axis(module, output)
        if axis is None:
            return None
        self.latest = Units(output.shape, axis)
        return self.latest

    def inherited_axis(self, output: Tensor) -> int:
        """An activation function has the units of the layer before it."""
        if self.latest and self.latest.shape == output.shape:
            return self.latest.axis
        return 1 if output.dim() > 3 else output.dim() - 1

    def read_gradient(
        self, call: Call, position: int, gradient: Tensor
    ) -> Units | None:
        units = call.notes.get(self)
        if units is None or not call.part.parameters or not has_units(gradient):
            return None
        if gradient.numel() != units.shape.numel():
            return None
        if gradient.shape != units.shape:  # it has that of the output's base
            gradient = elements(gradient).reshape(units.shape)
        seen = Units(units.shape, units.axis)
        self.find_dead(seen, elements(gradient), torch.abs)
        return seen

    def find_dead(
        self, units: Units, tensor: Tensor, margins_of: Callable[[Tensor], Tensor]
    ) -> None:
        # One image or sequence usually wakes every unit, which spares reading the rest.
        if tensor.is_cpu and tensor.dim() > 2 and units.axis > 0:
            margins = units.largest_of_each(margins_of(tensor[:1]))
            self.gauge.send(margins, units.note_margins)
            if units.dead is not None and not np.count_nonzero(units.dead):
                return
        margins = units.largest_of_each(margins_of(tensor))
        self.gauge.send(margins, units.note_margins)

    def tallies(self, observed: Observed) -> Iterator[tuple[Key, np.ndarray]]:
        for key, calls in observed.calls.by_key.items():
            for call in calls:
                arrivals = observed.calls.arrivals.get(call, [])
                notes = [call.notes, *(arrival.notes for _, arrival in arrivals)]
                for units in (each.get(self) for each in notes):
                    if units is not None and units.dead is not None:
                        yield key, units.dead

    def combine(self, tallies: list[np.ndarray]) -> float | None:
        """A unit is alive if any micro-batch on any rank saw it so."""
        if len(set(map(len, tallies))) > 1:
            return None
        dead = reduce(np.logical_and, tallies)
        return int(np.count_nonzero(dead)) / len(dead)


def has_units(tensor: Any) -> bool:
    return is_readable(tensor) and tensor.dim() > 0


def unit_axis(module: nn.Module, output: Tensor) -> int | None:
    """Where a layer with weights has its units, if that can be told."""
    if isinstance(module, FEATURES_LAST):
        return output.dim() - 1
    if isinstance(module, CHANNELS_FIRST):
        kernel_size = getattr(module, "kernel_size", None)
        return output.dim() - len(kernel_size) - 1 if kernel_size else 1
    # A layer of someone's own, such as GPT-2's Conv1D: its bias has one entry a unit.
    bias = getattr(module, "bias", None)
    if (
        isinstance(bias, Tensor)
        and output.dim() <= 3
        and bias.shape == output.shape[-1:]
    ):
        return output.dim() - 1
    return None
