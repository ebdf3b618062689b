"""Runs one side's step from the saved state, at weights that may be nudged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...inspection.formats import is_inexact
from ..chance import advance, generators_of
from ..state import State
from .distances import pieces

StepFunction = Callable[[Any], object]


class Nudge(NamedTuple):
    """Multiplies each weight by ``1 + size * noise``. Draw 0 leaves them as they are."""

    draw: int = 0
    size: float = 0.0

    @property
    def loss_factor(self) -> float:
        """This changes the roundings of a gradient that the weights have no say in."""
        return 1 + self.size * (-1) ** self.draw if self.draw else 1.0

    def apply(self, parameters: list[Tensor]) -> None:
        if not self.draw:
            return
        generator = torch.Generator().manual_seed(self.draw)
        for parameter in filter(can_be_nudged, parameters):
            for piece in pieces(parameter.data):
                noise = torch.empty(piece.shape, dtype=torch.float32, device="cpu")
                noise.normal_(std=self.size, generator=generator)
                piece.addcmul_(piece.clone(), noise.to(piece.device))


def can_be_nudged(parameter: Tensor) -> bool:
    is_plain = parameter.layout == torch.strided and not parameter.is_inference()
    return is_inexact(parameter) and is_plain and parameter.element_size() > 1


class Observer:
    """Looks into one run. Compiled code then runs eagerly, or it would see nothing."""

    def during_step(self) -> AbstractContextManager[object]:
        return nullcontext()

    def during_backward(self) -> AbstractContextManager[object]:
        return nullcontext()


@dataclass
class Side:
    label: str  # "first" or "second"
    model: nn.Module
    step: StepFunction
    #: In the order of the pairs.
    parameters: list[Tensor]
    state: State

    def run(
        self,
        nudge: Nudge,
        observer: Observer | None = None,
        other_random_numbers: bool = False,
    ) -> float | None:
        """Leave the step's gradients in ``.grad``, and return its loss if that is seen."""
        self.state.restore()
        nudge.apply(self.parameters)
        if other_random_numbers:
            advance(self.generators)
        backward = Backward(nudge.loss_factor, observer)
        with torch.enable_grad(), backward.installed():
            if observer is None:
                self.step(self.model)
            else:
                with torch.compiler.set_stance("force_eager"), observer.during_step():
                    self.step(self.model)
        return backward.total_loss()

    @cached_property
    def generators(self) -> list[Any]:
        return generators_of(self.model)


class Backward:
    """Stands in for ``torch.autograd.backward``, to read the loss and to nudge it."""

    def __init__(self, loss_factor: float, observer: Observer | None) -> None:
        self.loss_factor = loss_factor
        self.observer = observer
        self.original = torch.autograd.backward
        self.losses: list[Tensor] = []
        self.is_running = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        def backward(*args: Any, **options: Any) -> None:
            self.run(*args, **options)

        torch.autograd.backward = backward
        try:
            yield
        finally:
            torch.autograd.backward = self.original

    def run(
        self, tensors: Any, grad_tensors: Any = None, *args: Any, **options: Any
    ) -> None:
        if self.is_running:  # a reentrant checkpoint's inner pass
            self.original(tensors, grad_tensors, *args, **options)
            return
        if is_loss(tensors) and grad_tensors is None:
            self.losses.append(tensors.detach().clone())
            if self.observer or self.loss_factor != 1:
                grad_tensors = [torch.full_like(tensors, self.loss_factor)]
                # Given a tensor, torch would switch the observer's function mode off.
                tensors = [get_gradient_edge(tensors)]
        self.is_running = True
        try:
            with (self.observer or Observer()).during_backward():
                self.original(tensors, grad_tensors, *args, **options)
        finally:
            self.is_running = False

    def total_loss(self) -> float | None:
        return sum(loss.item() for loss in self.losses) if self.losses else None


def is_loss(root: object) -> bool:
    if not isinstance(root, Tensor):
        return False
    return root.requires_grad and root.is_floating_point() and root.numel() == 1
