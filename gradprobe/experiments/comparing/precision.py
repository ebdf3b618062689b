"""Finds the coarsest precision that a step computes in, by watching it run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...inspection.formats import float32_setting, is_inexact
from .side import Nudge, Observer, Side

FLOAT32_EPS = torch.finfo(torch.float32).eps


class Precision(NamedTuple):
    eps: float
    name: str

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        limits = torch.finfo(dtype)
        return cls(limits.eps, limits.dtype)

    @property
    def is_low(self) -> bool:
        return self.eps > FLOAT32_EPS

    @property
    def nudge(self) -> float:
        """Low precisions add up in float32, so their long sums lose less."""
        return self.eps / 2 if self.is_low else 8 * self.eps


#: What a backend may use in place of float32.
SHORTCUTS = {"tf32": Precision(2**-10, "TF32"), "bf16": Precision.of(torch.bfloat16)}


def coarsest_precision(side: Side) -> Precision:
    survey = Survey()
    side.run(Nudge(), survey)
    stored = {Precision.of(p.dtype) for p in side.parameters if p.grad is not None}
    return max(survey.precisions | stored, default=Precision.of(torch.float64))


class Survey(TorchFunctionMode, Observer):
    """Counts what is computed from the weights. A coarse constant may be the fault."""

    def __init__(self) -> None:
        super().__init__()
        self.precisions: set[Precision] = set()
        self.in_backward = False

    def during_step(self) -> "Survey":
        return self

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        self.in_backward = True
        with self:
            yield
        self.in_backward = False

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple) else (result,)
        for tensor in filter(is_inexact, results):
            if self.in_backward or any(map(carries_weights, [tensor, *args])):
                self.precisions.add(precision_of(tensor, function))
        return result


def carries_weights(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.requires_grad or isinstance(value, nn.Parameter)


def precision_of(result: Tensor, function: Callable) -> Precision:
    plain = Precision.of(result.dtype)
    if result.dtype != torch.float32:
        return plain
    if not result.is_cuda:
        matmul = getattr(torch.backends.mkldnn, "matmul", None)
        return SHORTCUTS["bf16"] if float32_setting(matmul) == "bf16" else plain
    name = getattr(function, "__name__", "")
    if name.startswith("conv"):
        backend = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
    elif name.startswith(("lstm", "gru", "rnn")):
        backend = getattr(torch.backends.cudnn, "rnn", torch.backends.cudnn)
    else:
        backend = torch.backends.cuda.matmul
    return SHORTCUTS.get(float32_setting(backend), plain)
