"""Tells each ``Loop`` of the calls that training loops make, anywhere in the process."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...data.evidence.loop import Action
from .. import _torch
from ..passes import Clip, Request
from ..steps.loop import Loop
from .module_hooks import is_tracing
from .shared import Shared


class ThreadState(threading.local):
    in_backward = False
    updates = 0


thread = ThreadState()


def install(patches: Shared) -> None:
    thread.in_backward = False  # Ctrl-C may have left it set
    # Tensor.backward looks this up at each call. It returns after DDP's all-reduce.
    patches.wrap(torch.autograd, "backward", backward)
    patches.wrap(GradScaler, "scale", scale)
    patches.wrap(GradScaler, "unscale_", unscale)
    patches.wrap(GradScaler, "step", scaler_step)
    patches.wrap(GradScaler, "update", scaler_update)
    patches.wrap(Optimizer, "zero_grad", zero_grad)
    patches.wrap_unless_compiled(nn.Module, "zero_grad", zero_grad)
    # clip_grad_norm_ ends in the first of these, under whatever name it was imported.
    patches.wrap_unless_compiled(*_torch.CLIPS_BY_NORM, clip_by_norm)
    patches.wrap_unless_compiled(nn.utils, "clip_grads_with_norm_", clip_by_norm)
    patches.wrap_unless_compiled(nn.utils, "clip_grad_value_", clip_by_value)
    patches.wrap_unless_compiled(torch.utils, "swap_tensors", swap_tensors)
    # Global hooks see the real optimizer inside a framework's wrapper.
    before = torch.compiler.disable(before_update)
    after = torch.compiler.disable(after_update)
    patches.undo_steps.append(register_optimizer_step_pre_hook(before).remove)
    patches.undo_steps.append(register_optimizer_step_post_hook(after).remove)


INTERCEPTION = Shared(install)


def ask(loop: Loop, method: Callable[..., Any], *args: object) -> Any:
    with loop.lock:
        return loop.guard(method, loop, *args)


def tell_all(method: Callable[..., None], *args: object) -> None:
    if not is_tracing():
        for loop in list(INTERCEPTION.users):
            ask(loop, method, *args)


def backward(original: Callable, /, *args: Any, **kwargs: Any) -> None:
    # A reentrant checkpoint calls backward again from inside.
    if thread.in_backward or _torch.graph_task() != _torch.NO_TASK or is_tracing():
        return original(*args, **kwargs)
    request = read_request(*args, **kwargs)
    following = []
    try:
        thread.in_backward = True
        for loop in list(INTERCEPTION.users):
            if ask(loop, Loop.follow_if_ours, request):
                following.append(loop)
        original(*args, **kwargs)
    except BaseException:
        for loop in following:
            ask(loop, Loop.backward_failed)
        raise
    finally:
        thread.in_backward = False
    for loop in following:
        ask(loop, Loop.after_backward)


def read_request(
    tensors: Any = None, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> Request:
    given = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    roots = [each for each in given if isinstance(each, Tensor)]
    are_scalars = len(roots) == len(given) and all(each.numel() == 1 for each in roots)
    losses = roots if are_scalars and grad_tensors is None else []
    return Request(roots, losses, selective=kwargs.get("inputs") is not None)


def before_update(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
    tell_all(Loop.before_update, optimizer, has_closure)


def after_update(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    thread.updates += 1
    tell_all(Loop.after_update, optimizer)


def zero_grad(original: Callable, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tell_all(Loop.clears, owner)
    return original(owner, *args, **kwargs)


def swap_tensors(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(weakref.getweakrefcount, [*args, *kwargs.values()])):
        tell_all(Loop.drop_marks)
    return original(*args, **kwargs)


def clip_by_norm(
    original: Callable,
    /,
    parameters: Any,
    max_norm: Any,
    total_norm: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    parameters = listed(parameters)
    result = original(parameters, max_norm, total_norm, *args, **kwargs)
    tell_all(Loop.clipped, Clip(Action.CLIP_NORM, parameters, max_norm, total_norm))
    return result


def clip_by_value(
    original: Callable, /, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = listed(parameters)
    result = original(parameters, clip_value, *args, **kwargs)
    tell_all(Loop.clipped, Clip(Action.CLIP_VALUE, parameters, clip_value))
    return result


def listed(parameters: Any) -> list[Tensor]:
    """A generator could be read only once."""
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def scale(original: Callable, scaler: GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled():
        tell_all(Loop.scaling_begins, scaler)
    return original(scaler, outputs)


def unscale(original: Callable, scaler: GradScaler, optimizer: Any) -> None:
    original(scaler, optimizer)
    if scaler.is_enabled():
        tell_all(Loop.unscaled, optimizer)


def scaler_step(
    original: Callable, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    updates_before = thread.updates
    result = original(scaler, optimizer, *args, **kwargs)
    if scaler.is_enabled():
        was_skipped = thread.updates == updates_before
        tell_all(Loop.scaler_stepped, optimizer, was_skipped)
    return result


def scaler_update(
    original: Callable, scaler: GradScaler, *args: Any, **kwargs: Any
) -> None:
    original(scaler, *args, **kwargs)
    tell_all(Loop.scaling_ends, scaler)
