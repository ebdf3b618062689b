"""The operations between the start of a forward pass and the backward pass."""

import math
import traceback
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from ....inspection.containers import tensors_in
from ....inspection.functions import EXITS, is_in_place, plain_name
from ....inspection.source import users_line
from ... import _torch
from ...measuring.extents import Extent, extents_of
from ...measuring.gauge import Gauge, on_host
from ..graph.marks import PLACE, ParameterSets, Place
from .operations import Operation

OPERATION = "gradprobe.operation"
MOST_UNSEEN_NODES = 256
#: Functions that take only the shape, type or device of a tensor.
IMITATIONS = {"new", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
#: Those that do so with all but their first argument.
CONVERSIONS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
#: What these return is a gradient, or a fact about the tensor.
BOOKKEEPING = {"grad", "_grad", "_base", "backward"}


@dataclass(slots=True)
class Begun:
    """An operation that has not returned yet."""

    name: str
    operation: Operation
    tensors: list[Tensor]
    weights: list[Tensor]
    #: Those of the weights that are the model's.
    used: int
    #: The nodes of its arguments, which it may overwrite.
    nodes: list[Any]
    first_node_number: int
    is_under_no_grad: bool
    #: Autograd records nothing inside a ``Function``, and joins the graph afterwards.
    is_in_function: bool


class Trace:
    def __init__(self, gauge: Gauge, parameters: ParameterSets) -> None:
        self.gauge = gauge
        self.parameters = parameters
        self.operations: list[Operation] = []
        self.makers: dict[int, tuple[weakref.ref[Tensor], Operation]] = {}
        #: The parameters that were used with gradients enabled.
        self.in_graph = 0
        #: Operations before this one may have had readers that were not seen.
        self.is_whole_from = 0
        #: Those that made the losses. Set when the backward pass begins.
        self.last: list[Operation] = []

    def note_gap(self) -> None:
        self.is_whole_from = len(self.operations)

    def note_losses(self, losses: list[Tensor]) -> None:
        self.last = [each for loss in losses for each in self.makers_of(loss)]

    def begin(self, name: str, arguments: Any) -> Begun:
        tensors = values_read_by(name, tensors_in(arguments))
        operation = Operation(Place(plain_name(name), users_line()))
        for tensor in tensors:
            if torch.is_grad_enabled() and not tensor.requires_grad:
                self.note_function_without_graph(tensor)
            makers = self.makers_of(tensor)
            operation.inputs += makers
            if not makers and not isinstance(tensor, nn.Parameter):
                operation.outside += self.extents([tensor])
        operation.fills_with_infinity = has_infinity(arguments)
        is_in_function = not torch.is_grad_enabled() and _torch.in_function_forward()
        return Begun(
            name,
            operation,
            tensors,
            weights=[each for each in tensors if isinstance(each, nn.Parameter)],
            used=sum(self.parameters.by_id.get(id(each), 0) for each in tensors),
            nodes=[each.grad_fn for each in tensors if each.grad_fn is not None],
            first_node_number=_torch.next_node_number(),
            is_under_no_grad=not (torch.is_grad_enabled() or is_in_function),
            is_in_function=is_in_function,
        )

    def end(self, begun: Begun, returned: Any) -> None:
        operation = begun.operation
        is_assignment = begun.name == "__setitem__"
        results = begun.tensors[:1] if is_assignment else tensors_in(returned)
        operation.leaves_torch = begun.name in EXITS
        if not (results or operation.leaves_torch):
            return
        self.operations.append(operation)
        operation.results = self.extents(results)
        may_be_bad = not all(extent.is_finite for extent in operation.results)
        if may_be_bad or not all(map(on_host, results)):
            operation.weights = self.extents(begun.weights)
        self.note_cut(begun, results)
        for tensor in results:
            self.note_maker(begun, tensor)

    def note_cut(self, begun: Begun, results: list[Tensor]) -> None:
        operation = begun.operation
        goes_on = any(each.requires_grad for each in results)
        if begun.is_in_function:
            note_hidden_parameters(operation, begun.used)
        if begun.is_in_function or (goes_on and not begun.is_under_no_grad):
            operation.uses = begun.used
            self.in_graph |= begun.used
            return
        if begun.is_under_no_grad:
            operation.is_under_no_grad = True
            operation.leaves_out |= begun.used
        else:
            operation.cuts_off = begun.used
        for node in begun.nodes:
            operation.cuts_off |= self.parameters.behind(node)

    def note_function_without_graph(self, tensor: Tensor) -> None:
        """A ``Function`` joins the graph only if one of its arguments needs a gradient."""
        for maker in self.makers_of(tensor):
            if maker.function_call is not None:
                cut = Operation(maker.function_call, [maker], results=maker.results)
                cut.cuts_off = maker.hides
                self.operations.append(cut)
                self.makers[id(tensor)] = weakref.ref(tensor), cut

    def note_maker(self, begun: Begun, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            return
        entry = weakref.ref(tensor), begun.operation
        base = _torch.base(tensor)
        is_written = is_in_place(begun.name)
        if is_written and base is not None and not isinstance(base, nn.Parameter):
            begun.operation.inputs += self.makers_of(base)
            self.makers[id(base)] = weakref.ref(base), begun.operation
        self.makers[id(tensor)] = entry
        made_here = range(begun.first_node_number, _torch.next_node_number())
        waiting: list[Any] = [tensor.grad_fn]
        while waiting:
            node = waiting.pop()
            is_new = node is not None and _torch.node_number(node) in made_here
            if is_new and OPERATION not in node.metadata:
                node.metadata[OPERATION] = begun.operation
                node.metadata[PLACE] = begun.operation.place
                waiting += [each for each, _ in node.next_functions]

    def makers_of(self, tensor: Tensor) -> list[Operation]:
        """The operation that made it or, if that was not seen, the nearest that were."""
        entry = self.makers.get(id(tensor))
        if entry and entry[0]() is tensor:
            return [entry[1]]
        if tensor.grad_fn is None:
            return []
        found = []
        waiting: list[Any] = [tensor.grad_fn]
        seen: set[Any] = set()
        while waiting and len(seen) < MOST_UNSEEN_NODES:
            node = waiting.pop()
            if node is None or node in seen or not node.next_functions:
                continue
            seen.add(node)
            if OPERATION in node.metadata:
                found.append(node.metadata[OPERATION])
            else:
                waiting += [each for each, _ in node.next_functions]
        if waiting:
            self.note_gap()
        # What was not seen may have made a NaN, which its first reader must not answer for.
        unseen = Operation(Place("", None), found, results=self.extents([tensor]))
        self.operations.append(unseen)
        self.makers[id(tensor)] = weakref.ref(tensor), unseen
        return [unseen]

    def extents(self, tensors: Iterable[Tensor]) -> list[Extent]:
        return extents_of(tensors, self.gauge)


def note_hidden_parameters(operation: Operation, used: int) -> None:
    operation.hides = used
    for earlier in operation.inputs:
        operation.hides |= earlier.hides
    if operation.hides:
        operation.function_call = running_function()


def running_function() -> Place | None:
    """The call of the outermost running ``Function``, such as a reentrant checkpoint."""
    place = None
    for frame, _ in traceback.walk_stack(None):
        if is_functions_forward(frame):
            is_checkpoint = frame.f_code is CheckpointFunction.forward.__code__
            word = "checkpoint" if is_checkpoint else "apply"
            place = Place(word, users_line(frame.f_back))
    return place


def is_functions_forward(frame: FrameType) -> bool:
    """It is told by its context, since ``apply`` has no frame from torch 2.14 on."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount:
        return False
    return isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx)


def values_read_by(name: str, tensors: list[Tensor]) -> list[Tensor]:
    if name in IMITATIONS:
        return tensors[1:]
    if name.endswith("_like") or name in BOOKKEEPING:
        return []
    return tensors[:1] if name in CONVERSIONS else tensors


def has_infinity(arguments: tuple[tuple, dict]) -> bool:
    args, kwargs = arguments
    given = [*args, *kwargs.values()]
    return any(isinstance(each, float) and math.isinf(each) for each in given)
