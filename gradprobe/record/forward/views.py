"""Follows an output that is a view. Changed in place, a view loses its hooks.

Its gradient then goes straight to its base, from which it is cut out again.
"""

from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor

from ...inspection.graphs import nodes_behind
from .. import _torch
from ..passes import Call, Receiver

Gradients = tuple[Tensor | None, ...]
SHARED = "its output shares memory with a tensor that is then changed in place"


def is_all_of(view: Tensor, base: Tensor) -> bool:
    """Whether the view merely rearranges its base, so that the two norms are equal."""
    if view.is_nested or view.numel() != base.numel() or view.dtype != base.dtype:
        return False
    return view.is_contiguous() or sorted(view.stride()) == sorted(base.stride())


class Place:
    """Where a view lies in its base."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.size = view.size()
        self.stride = view.stride()
        self.offset = view.storage_offset() - base.storage_offset()
        self.base_stride = base.stride()

    def cut_from(self, gradient: Tensor) -> Tensor:
        gradient = gradient.detach()
        if gradient.stride() != self.base_stride or gradient.storage_offset():
            laid_out_as_base = gradient.new_empty_strided(
                gradient.size(), self.base_stride
            )
            gradient = laid_out_as_base.copy_(gradient)
        return gradient.as_strided(self.size, self.stride, self.offset)


class View:
    """Hooks both a view and its base, and sees in backward which of them to trust."""

    def __init__(
        self, call: Call, receiver: Receiver, position: int, view: Any, base: Any
    ) -> None:
        self.call = call
        self.receiver = receiver
        self.position = position
        self.view_index = _torch.output_number(view)
        self.base_index = _torch.output_number(base)
        self.can_be_cut_out = view.dtype == base.dtype
        self.counter = view.detach()  # shares the version counter...
        self.counter.data = self.counter.new_empty(0)  # ...but holds no memory
        self.version = _torch.version(view)
        self.view_hook = view.grad_fn.register_prehook(
            partial(receiver.guard, self.at_view)
        )
        base.grad_fn.register_prehook(partial(receiver.guard, self.at_base))

    def was_changed(self) -> bool:
        return _torch.version(self.counter) != self.version

    def deliver(self, gradient: Tensor) -> None:
        self.receiver.receive(self.call, self.position, gradient)

    def at_view(self, gradients: Gradients) -> None:
        gradient = gradients[self.view_index]
        if gradient is None or not self.receiver.wants_gradients():
            return
        if self.was_changed():
            self.at_changed_view(gradient)
        else:
            self.deliver(gradient)

    def at_base(self, gradients: Gradients) -> None:
        gradient = gradients[self.base_index]
        if (
            gradient is not None
            and self.was_changed()
            and self.receiver.wants_gradients()
        ):
            self.at_changed_base(gradient)

    def at_changed_view(self, gradient: Tensor) -> None:
        """The gradient of whatever read the view before it was changed."""

    def at_changed_base(self, gradient: Tensor) -> None:
        raise NotImplementedError


class OwnView(View):
    """The layer made the base, so all of the base's gradient came through the view."""

    def __init__(
        self, call: Call, receiver: Receiver, position: int, view: Any, base: Any
    ) -> None:
        super().__init__(call, receiver, position, view, base)
        self.place = Place(view, base)
        # If the layer itself wrote to a slice, later code may read it through the base.
        self.written_by_layer = _torch.writes_to_a_view(base.grad_fn)

    def was_changed(self) -> bool:
        return self.written_by_layer or super().was_changed()

    def at_changed_base(self, gradient: Tensor) -> None:
        if self.can_be_cut_out:
            self.deliver(self.place.cut_from(gradient))
        else:
            self.call.obstacle = SHARED


class BorrowedView(View):
    """The base has other uses, so only what passes the in-place operation counts."""

    def __init__(
        self,
        call: Call,
        receiver: Receiver,
        position: int,
        view: Any,
        base: Any,
        is_whole: bool,
    ) -> None:
        super().__init__(call, receiver, position, view, base)
        self.place = None if is_whole else Place(view, base)
        #: No other view stands between it and the base, or beside it.
        self.is_alone = is_whole or view.grad_fn.next_functions[0][0] is base.grad_fn
        #: The base's node was found in the model's graph, and with it any writer.
        self.was_traced = False
        self.parts: list[Tensor] = []

    def has_its_node(self) -> bool:
        """If its node is gone, it was overwritten through some other view."""
        return _torch.is_attached(self.view_hook)

    def at_changed_view(self, gradient: Tensor) -> None:
        self.parts.append(gradient.detach())

    def at_writer(self, gradients: Gradients, _: Gradients) -> None:
        gradient = gradients[0]
        if (
            gradient is not None
            and self.can_be_cut_out
            and self.receiver.wants_gradients()
        ):
            self.parts.append(self.place.cut_from(gradient) if self.place else gradient)

    def at_changed_base(self, gradient: Tensor) -> None:
        parts, self.parts = self.parts, []
        # Two parts: it was read and then overwritten, but perhaps through another view.
        parts_are_ours = len(parts) == 1 or (len(parts) > 1 and self.is_alone)
        if self.can_be_cut_out and self.was_traced and parts_are_ours:
            self.deliver(sum(parts[1:], parts[0]))
        else:
            self.call.obstacle = SHARED


def hook_writers(borrowed: list[tuple[BorrowedView, Any]], output: Any) -> None:
    """After a forward pass, hook the in-place operations on borrowed memory."""
    changed = [(view, base_node) for view, base_node in borrowed if view.was_changed()]
    if not changed:
        return
    nodes = nodes_behind(output)
    writers = {
        node.next_functions[0]: node for node in nodes if _torch.writes_to_a_view(node)
    }
    views_of = Counter(base_node for _, base_node in changed)
    for view, base_node in changed:
        view.was_traced = base_node in nodes
        view.is_alone &= views_of[base_node] == 1
        writer = writers.get((base_node, view.base_index))
        if writer and view.has_its_node():
            writer.register_hook(partial(view.receiver.guard, view.at_writer))
