"""Sorts module calls into forward passes, and has the layers' outputs hooked."""

import inspect
import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data import Status
from ...inspection.containers import tensors_in
from .. import _torch
from ..guard import Audience, Guard
from ..meters import Meter
from ..passes import Arrival, Call, ForwardPass, Forwards, Request
from ..steps.loop import Loop
from .checkpoints import Replays
from .layers import Part
from .outputs import OutputHooks
from .views import BorrowedView, hook_writers


@dataclass(slots=True)
class Frame:
    """A call that has not returned yet."""

    part: Part
    first_node_number: int
    called_a_child: bool = False


@dataclass(slots=True)
class ModelCall:
    """The outermost running call of the model."""

    frame: Frame
    forward: ForwardPass | None  # None for validation, or a checkpoint's repeat
    borrowed: list[tuple[BorrowedView, Any]] = field(default_factory=list)


class ThreadState(threading.local):
    """Another thread may evaluate the model while this one trains it."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.model_call: ModelCall | None = None


class Capture:
    def __init__(self, loop: Loop, meters: Audience[Meter], guard: Guard) -> None:
        self.loop = loop
        self.tree = loop.tree
        self.meters = meters
        self.guard = guard
        self.replays = Replays()
        self.serials = itertools.count()
        self.thread = ThreadState()
        self.forwards = Forwards()
        self.loose_pass: ForwardPass | None = None  # of parts called by themselves
        self.saw_autograd_grad = False
        self.has_checked_model = False

    def take_forwards(self) -> Forwards:
        """What has run since this was last asked."""
        forwards, self.forwards = self.forwards, Forwards()
        self.loose_pass = None
        self.has_checked_model = False
        return forwards

    def forget_running_calls(self) -> None:
        """Ctrl-C, or hooks that came off, can leave calls that never return."""
        self.thread = ThreadState()

    def end_step(self) -> None:
        self.saw_autograd_grad = False
        self.replays.end_step()

    # Gradients as they arrive

    def wants_gradients(self) -> bool:
        """``autograd.grad`` fills no ``.grad``, and so does not count."""
        loop = self.loop
        fills_every_grad = _torch.fills_every_grad()
        if loop.running is None and fills_every_grad:
            # It was begun by an alias of backward that is older than our wrapper.
            loop.guard(loop.before_backward, Request())
            _torch.after_backward(partial(loop.guard, loop.after_backward))
        backward = loop.running
        if backward is None or not (fills_every_grad or backward.selective):
            self.saw_autograd_grad = True
            return False
        return backward.recorded

    def receive(self, call: Call, position: int, gradient: Tensor) -> None:
        norm = self.loop.gauge.norm(gradient)
        notes = self.meters.tell(Meter.read_gradient, call, position, gradient)
        if self.loop.running:
            self.loop.running.arrivals.append(Arrival(call, position, norm, notes))

    # Module calls

    def before_call(self, module: nn.Module) -> None:
        thread = self.thread
        is_outer = not thread.frames and _torch.graph_task() == _torch.NO_TASK
        if is_outer and self.may_begin_a_pass(module):
            self.has_checked_model = True
            self.loop.follow_model()
        part = self.tree.by_module.get(id(module))
        if part is None:
            return
        if thread.frames:
            thread.frames[-1].called_a_child = True
        frame = Frame(part, _torch.next_node_number())
        thread.frames.append(frame)
        if part is self.tree.root and thread.model_call is None:
            thread.model_call = ModelCall(frame, self.begin_model_call())
        if is_outer:
            self.meters.tell(Meter.outer_call_begins, part)

    def may_begin_a_pass(self, module: nn.Module) -> bool:
        """Then is the time to see whether the model has changed."""
        if not (self.loop.is_own_thread and torch.is_grad_enabled()):
            return False
        return module is self.tree.root.module or not self.has_checked_model

    def after_call(
        self, module: nn.Module, args: tuple, kwargs: dict, output: Any
    ) -> Any:
        """Return what stands for the output, or None."""
        thread = self.thread
        if not thread.frames or thread.frames[-1].part.module is not module:
            return None
        frame = thread.frames.pop()
        model_call = thread.model_call
        is_model_call = model_call is not None and model_call.frame is frame
        if is_model_call:
            thread.model_call = None
        if kwargs:
            args = in_order(module, args, kwargs)

        forward = None
        if _torch.graph_task() != _torch.NO_TASK:
            call = self.replays.match(frame.part) if self.is_layer(frame) else None
        elif is_imaginary(output):
            call = None
        else:
            forward = self.pass_of(frame, model_call)
            call = self.note_call(frame, forward)
        if call is not None:
            output = self.follow(call, frame, model_call, args, output)
        if model_call and is_model_call:
            hook_writers(model_call.borrowed, output)
        if not thread.frames and _torch.graph_task() == _torch.NO_TASK:
            self.end_outer_call(frame.part, forward, args, output)
        return output

    def end_outer_call(
        self, part: Part, forward: ForwardPass | None, args: tuple, output: Any
    ) -> None:
        notes = self.meters.tell(Meter.outer_call_ended, part, forward, args, output)
        if forward is not None:
            for meter, note in notes.items():
                forward.notes.setdefault(meter, []).append(note)

    def is_layer(self, frame: Frame) -> bool:
        if self.tree.chosen is None:
            return not frame.called_a_child
        return frame.part in self.tree.chosen

    def begin_model_call(self) -> ForwardPass | None:
        if _torch.graph_task() != _torch.NO_TASK:
            return None
        if is_validation():
            self.forwards.untracked.add(self.tree.root)
            return None
        return self.begin_pass(is_model_call=True)

    def begin_pass(self, is_model_call: bool) -> ForwardPass:
        # Parts that are called after the model, such as a second head, join its pass.
        self.loose_pass = ForwardPass(next(self.serials), is_model_call)
        self.forwards.passes.append(self.loose_pass)
        return self.loose_pass

    def pass_of(self, frame: Frame, model_call: ModelCall | None) -> ForwardPass | None:
        if model_call:
            return model_call.forward
        if is_validation():
            self.forwards.untracked.add(frame.part)
            return None
        return self.loose_pass or self.begin_pass(is_model_call=False)

    def note_call(self, frame: Frame, forward: ForwardPass | None) -> Call | None:
        """Add a call to its forward pass. Return it if it is a layer's."""
        if forward is None:
            return None
        call = Call(frame.part, forward) if self.is_layer(frame) else None
        forward.calls.append((frame.part, call))
        return call

    def follow(
        self,
        call: Call,
        frame: Frame,
        model_call: ModelCall | None,
        args: tuple,
        output: Any,
    ) -> Any:
        """Measure a layer's output, and hook it if a gradient can come back to it."""
        if _torch.in_transform():
            call.obstacle = "it runs inside a torch.func transform"
            return output
        if not call.was_read:  # else this is a checkpoint's repeat
            call.was_read = True
            # One at a time, since a meter may read the notes of an earlier one.
            for meter, read_output in self.meters.overriders_of(Meter.read_output):
                call.notes[meter] = meter.guard(read_output, call, args, output)
        tensors = tensors_in(output)
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            call.fallback = Status.CUT
            hooks = OutputHooks(call, self, frame.first_node_number)
            output = hooks.attach(output)
            if model_call:
                model_call.borrowed += hooks.borrowed
            return output
        if not torch.is_grad_enabled() and _torch.in_function_forward():
            self.replays.expect(call)
        explain_no_gradient(call, output, tensors)
        return output


def explain_no_gradient(call: Call, output: Any, tensors: list[Tensor]) -> None:
    trainable = [p.requires_grad for p in call.part.module.parameters()]
    # Under no_grad, a layer without parameters is cut off rather than frozen.
    if not any(trainable) and (torch.is_grad_enabled() or trainable):
        call.fallback = Status.FROZEN
    if not tensors and output is not None:
        call.obstacle = f"no tensor was found in the {type(output).__name__} it returns"


def in_order(module: nn.Module, args: tuple, kwargs: dict) -> tuple:
    """All arguments as the signature lists them, so that keywords change nothing."""
    names = argument_names(inspect.getattr_static(type(module), "forward"))
    listed = [kwargs[name] for name in names if name in kwargs]
    unlisted = [kwargs[name] for name in sorted(kwargs) if name not in names]
    return *args, *listed, *unlisted


@lru_cache(maxsize=256)
def argument_names(forward: Hashable) -> list[str]:
    return list(inspect.signature(forward).parameters) if callable(forward) else []


def is_imaginary(output: Any) -> bool:
    """A pass on meta tensors only works out shapes."""
    return any(tensor.is_meta for tensor in tensors_in(output))


def is_validation() -> bool:
    training = torch.is_grad_enabled() or _torch.in_function_forward()
    return not training or _torch.in_transform()
