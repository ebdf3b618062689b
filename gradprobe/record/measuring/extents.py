"""A tensor's least and greatest value, which tell what is not finite in it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inspection.formats import is_dense
from .gauge import Gauge, Reading
from .norms import local

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Extent(NamedTuple):
    """Both ends are NaN if any value is."""

    least: Reading
    greatest: Reading

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.least.value) and math.isfinite(self.greatest.value)

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.greatest.value)

    @property
    def is_bad(self) -> bool:
        """Minus infinity is what a mask looks like, and so does not count."""
        return not self.greatest.value < math.inf


def is_readable(tensor: Any) -> bool:
    """Whether it is a dense tensor of real numbers, all of which are on this rank."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        return False
    if not is_dense(tensor) or tensor.is_meta or local(tensor) is not tensor:
        return False
    return tensor.numel() > 0


def extent_of(tensor: Tensor, gauge: Gauge) -> Extent:
    return Extent(*gauge.numbers(torch.stack(tensor.detach().aminmax())))


def extents_of(tensors: Iterable[Any], gauge: Gauge) -> list[Extent]:
    """Of those that can be read."""
    return [extent_of(each, gauge) for each in tensors if is_readable(each)]
