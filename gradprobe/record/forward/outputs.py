"""Hooks on the tensors that one call of a layer returns."""

from functools import partial
from typing import Any

from torch import Tensor

from ...inspection.containers import map_tensors, tensors_in
from ...inspection.formats import is_dense
from .. import _torch
from ..passes import Call, Receiver
from .views import BorrowedView, OwnView, is_all_of

LEAF_IN_CONTAINER = "it returns a parameter or another leaf in a list or a dict"


class OutputHooks:
    """The call made the autograd nodes from ``first_node_number`` on."""

    __slots__ = ("borrowed", "call", "first_node_number", "receiver")

    def __init__(self, call: Call, receiver: Receiver, first_node_number: int) -> None:
        self.call = call
        self.receiver = receiver
        self.first_node_number = first_node_number
        #: Views of memory that the layer did not make, each with that memory's node.
        self.borrowed: list[tuple[BorrowedView, Any]] = []

    def attach(self, output: Any) -> Any:
        """Hook an output, and return it or what stands for it."""
        if isinstance(output, Tensor):
            return self.attach_to_tensor(output, 0)
        # Whoever else holds the container may read a leaf's .grad, which a view lacks.
        if not is_immutable(output) and any(map(is_trainable_leaf, tensors_in(output))):
            self.call.obstacle = LEAF_IN_CONTAINER
            return output
        hooked: dict[int, Tensor] = {}

        def attach_once(tensor: Tensor) -> Tensor:
            if tensor.requires_grad and id(tensor) not in hooked:
                stand_in = self.attach_to_tensor(tensor, len(hooked))
                # A container that comes twice already holds the stand-in.
                hooked[id(tensor)] = hooked[id(stand_in)] = stand_in
            return hooked.get(id(tensor), tensor)

        # In place, since the loop may hold the container too, and read later writes.
        return map_tensors(output, attach_once, in_place=True)

    def attach_to_tensor(self, tensor: Tensor, position: int) -> Tensor:
        base = _torch.base(tensor)
        if base is None and self.made_here(tensor):
            self.hook(tensor, position)
        elif base is not None and self.made_here(base):
            self.follow_own_view(tensor, base, position)
        else:
            return self.follow_borrowed(tensor, base, position)
        return tensor

    def made_here(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        if node is None:
            return False
        number = _torch.node_number(node)
        return self.first_node_number <= number < _torch.next_node_number()

    def hook(self, tensor: Any, position: int) -> None:
        """A hook on the node, unlike one on the tensor, sees what other hooks return."""
        index = _torch.output_number(tensor)
        hook = partial(pass_on, self.receiver, self.call, position, index)
        tensor.grad_fn.register_prehook(partial(self.receiver.guard, hook))

    def follow_own_view(self, view: Tensor, base: Tensor, position: int) -> None:
        if is_all_of(view, base):  # as from nn.Linear on a batch of sequences
            self.hook(base, position)
        else:
            OwnView(self.call, self.receiver, position, view, base)

    def follow_borrowed(
        self, tensor: Tensor, base: Tensor | None, position: int
    ) -> Tensor:
        """The layer returns its input or its parameter, or a view of one."""
        is_whole = base is None
        base = tensor if base is None else base
        if is_whole or not self.made_here(tensor):
            if not is_dense(tensor):
                self.call.obstacle = "it returns its sparse or nested input"
                return tensor
            # A new view separates this use of the tensor from all others.
            tensor = tensor.view_as(tensor)
            _torch.run_when_ready(tensor.grad_fn)  # gradients add up in the old order
        if base.grad_fn is None:  # a leaf is never changed in place
            self.hook(tensor, position)
        else:
            view = BorrowedView(
                self.call, self.receiver, position, tensor, base, is_whole
            )
            self.borrowed.append((view, base.grad_fn))
        return tensor


def is_immutable(value: Any) -> bool:
    """Whether its tensors lie in nothing but tuples."""
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, Tensor) or not tensors_in(value)


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def pass_on(
    receiver: Receiver,
    call: Call,
    position: int,
    index: int,
    gradients: tuple[Tensor | None, ...],
) -> None:
    gradient = gradients[index]
    if gradient is not None and receiver.wants_gradients():
        receiver.receive(call, position, gradient)
