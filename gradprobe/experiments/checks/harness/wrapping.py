"""Stands in the way of ``forward`` and of ``backward``."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....inspection.containers import each_tensor

#: Takes a module's name, its own ``forward``, and the call's args and kwargs.
Around = Callable[[str, Callable[..., Any], tuple, dict], Any]
BACKWARDS = Tensor.backward, torch.autograd.backward


class StopStep(BaseException):
    """Ends the step early. Its ``except Exception`` does not catch this."""


@contextmanager
def around_forwards(model: nn.Module, around: Around) -> Iterator[None]:
    """Unlike a hook, this also sees ``module.forward(x)``."""
    own = {}
    try:
        for name, module in model.named_modules():
            forward = module.forward
            own[module] = vars(module).get("forward")
            vars(module)["forward"] = wrap(name, forward, around)
        yield
    finally:
        for module, original in own.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original


def wrap(name: str, forward: Callable[..., Any], around: Around) -> Callable[..., Any]:
    @functools.wraps(forward, assigned=(), updated=())  # keeps its signature
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(name, forward, args, kwargs)

    return wrapper


class Mode(TorchFunctionMode):
    """Sees each call of a torch function, while it is entered."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self.handle(func, args, kwargs or {})

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError


class Passes(Mode):
    """Adds up the losses that the step calls ``backward`` on, and runs the first few."""

    def __init__(self, to_run: float, stop_after: int | None) -> None:
        super().__init__()
        self.to_run = to_run
        self.stop_after = stop_after
        self.count = 0
        self.loss = 0.0
        self.roots: list[Tensor] = []
        self.before_backward: Callable[[], object] = lambda: None
        self.is_paused = False

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if self.is_paused or function not in BACKWARDS:
            return function(*args, **kwargs)
        roots = list(each_tensor(args[0]))
        seeds = list(each_tensor([kwargs.get("gradient"), kwargs.get("grad_tensors")]))
        for root, seed in zip(roots, seeds or map(torch.ones_like, roots)):
            self.loss += (root.detach() * seed).sum().item()
        self.roots += roots
        self.before_backward()
        if self.count < self.to_run:
            function(*args, **kwargs)
        self.count += 1
        if self.count == self.stop_after:  # what follows may clip or clear
            raise StopStep

    def backward_unseen(self, loss: Tensor) -> None:
        """A backward pass of our own, in the middle of the step."""
        self.is_paused = True
        try:
            loss.backward()
        finally:
            self.is_paused = False
