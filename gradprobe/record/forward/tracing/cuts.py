"""Finds the operations of a trace at which a graph ends, or that lead to no loss."""

from collections.abc import Iterator
from typing import NamedTuple

from ....data import SourceLine
from .operations import Operation, ancestors
from .trace import Trace


class GraphEnd(NamedTuple):
    operation: str
    line: SourceLine | None
    feeds_loss: bool | None
    #: Whose gradient cannot pass here. They may get one by another way.
    parameters: list[str]


def graph_ends(trace: Trace) -> Iterator[GraphEnd]:
    in_loss = ancestors(trace.last)
    exits = exits_after(trace.operations)
    out_of_sight = ancestors(trace.operations[: trace.is_whole_from])
    for operation in trace.operations:
        # Validation, or a target, may use a layer that is also used with gradients.
        members = operation.cuts_off | (operation.leaves_out & ~trace.in_graph)
        if not members:
            continue
        word, line = operation.place
        feeds_loss: bool | None = operation in in_loss
        if not feeds_loss and (operation in exits or operation in out_of_sight):
            feeds_loss = None
        if operation.is_under_no_grad:
            word = "no_grad"
        elif not feeds_loss and exits.get(operation) == "numpy":
            word = "numpy"
        yield GraphEnd(word, line, feeds_loss, trace.parameters.names_in(members))


def dead_ends(trace: Trace) -> Iterator[tuple[SourceLine, list[str]]]:
    """The lines that use parameters for a result from which no loss is made."""
    may_matter = {
        *ancestors(trace.last),
        *ancestors(trace.operations[: trace.is_whole_from]),
        *exits_after(trace.operations),
    }
    for operation in trace.operations if trace.last else []:
        if operation.uses and operation.place.line and operation not in may_matter:
            yield operation.place.line, trace.parameters.names_in(operation.uses)


def exits_after(operations: list[Operation]) -> dict[Operation, str]:
    """For each operation whose values later left torch, the way by which they did."""
    exits: dict[Operation, str] = {}
    for operation in reversed(operations):
        if operation.leaves_torch:
            exits[operation] = operation.place.operation
        if operation in exits:
            exits |= dict.fromkeys(operation.inputs, exits[operation])
    return exits
