"""A ``TorchFunctionMode`` that can go on and off between other people's modes."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from ....inspection.functions import name_of
from ... import _torch
from ...guard import Guard
from ...patching.module_hooks import is_tracing

#: They come often, and neither make nor read a value.
QUESTIONS = {
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad"),
    *("grad_fn", "is_floating_point", "is_nested", "is_cuda", "is_cpu", "layout"),
    *("stride", "is_contiguous", "__len__", "__set__", "_set_grad_enabled"),
}


class OperationListener(Protocol):
    guard: Guard

    def before_operation(self, name: str, arguments: tuple[tuple, dict]) -> Any:
        """Return what ``after_operation`` is to be given, or None to skip that."""

    def after_operation(self, begun: Any, result: Any) -> None: ...


class Mode(TorchFunctionMode):
    def __init__(self, listener: OperationListener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        guard = self.listener.guard
        begun = guard(self.begin, function, (args, kwargs))
        result = function(*args, **kwargs)
        if begun is not None:
            guard(self.listener.after_operation, begun, result)
        return result

    def begin(self, function: Callable, arguments: tuple[tuple, dict]) -> Any:
        name = name_of(function)
        if name in QUESTIONS or is_own_call() or is_tracing() or _torch.in_transform():
            return None
        return self.listener.before_operation(name, arguments)

    def put_on(self) -> None:
        """Under the user's modes, since each of them ends by taking off the topmost."""
        modes = _torch.function_modes()
        if self not in modes:
            devices = list(filter(_torch.sets_default_device, modes))  # stay lowest
            others = [each for each in modes if each not in devices]
            _torch.set_function_modes([*devices, self, *others])

    def take_off(self) -> bool:
        """Whether it was on, in this thread."""
        modes = _torch.function_modes()
        if self in modes:
            _torch.set_function_modes([each for each in modes if each is not self])
        return self in modes


def is_own_call() -> bool:
    """Whether a meter, and not the user's code, has called the running operation."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Mode.__torch_function__.__code__:
        frame = frame.f_back
    while frame is not None and (frame := frame.f_back) is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_another_mode = frame.f_code.co_name == "__torch_function__"
        if package != "torch" and not is_another_mode:
            return package == "gradprobe"
    return False
