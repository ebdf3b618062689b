"""Runs code in float64, whatever formats it asks for, so that slopes can be measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....inspection.containers import map_tensors
from ....inspection.functions import is_in_place
from .wrapping import Mode, around_forwards

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
HUGE = 1e30
#: Each of these options makes an embedding's gradient differ from its slope, on purpose.
PLAIN_EMBEDDING = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(WIDER[tensor.dtype]) if tensor.dtype in WIDER else tensor


def widen_argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    return map_tensors(value, widen)


def without_swallowed(total: Any) -> Any:
    """No format keeps a score that is added to a mask's huge number: its slope is zero.

    That shows where all of a row is masked, as at a position of padding.
    """
    if not isinstance(total, Tensor) or not total.requires_grad or total.ndim < 3:
        return total
    if total.is_complex() or not total.numel() or not total.detach().min() < -HUGE:
        return total
    return torch.where(total < -HUGE, total.detach(), total)


@contextmanager
def in_float64(model: nn.Module) -> Iterator[None]:
    default = torch.get_default_dtype()
    mode = Float64()
    try:
        torch.set_default_dtype(torch.float64)
        with around_forwards(model, mode.around), mode:
            yield
    finally:
        torch.set_default_dtype(default)


class Float64(Mode):
    #: Torch sets a mode aside while it handles a function, even if that is ``backward``.
    is_set_aside = False

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(function, "__name__", "")
        if function in CASTS:
            return args[0].double()
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if function is F.embedding:
            kwargs = kwargs | PLAIN_EMBEDDING
        # A copy would take the write or the hook that is meant for the tensor itself.
        is_about_tensor = name in ("register_hook", "retain_grad")
        untouched = 1 if is_in_place(name) or is_about_tensor else 0
        args = (*args[:untouched], *map(widen_argument, args[untouched:]))
        kwargs = {key: widen_argument(value) for key, value in kwargs.items()}
        was_set_aside, self.is_set_aside = self.is_set_aside, True
        try:
            result = function(*args, **kwargs)
        finally:
            self.is_set_aside = was_set_aside
        return without_swallowed(result) if name in SUMS else result

    def around(
        self, name: str, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> Any:
        args, kwargs = map_tensors((args, kwargs), widen)
        if not self.is_set_aside:
            return forward(*args, **kwargs)
        # A checkpoint runs this module again, from inside the backward pass.
        self.is_set_aside = False
        try:
            with self:
                return forward(*args, **kwargs)
        finally:
            self.is_set_aside = True
