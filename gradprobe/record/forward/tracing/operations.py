"""One call of a torch function, as a trace keeps it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ....inspection.graphs import reachable
from ...measuring.extents import Extent
from ..graph.marks import Place


@dataclass(eq=False, slots=True)
class Operation:
    place: Place
    #: Those that made its arguments.
    inputs: list["Operation"] = field(default_factory=list, repr=False)
    #: Of the arguments that no traced operation made, such as data and targets.
    outside: list[Extent] = field(default_factory=list)
    #: Of its parameters. On the CPU they are read only if a result is not finite.
    weights: list[Extent] = field(default_factory=list)
    results: list[Extent] = field(default_factory=list)
    #: It was given infinity as a number, as in making a mask.
    fills_with_infinity: bool = False
    #: The parameters that it used with gradients on.
    uses: int = 0
    #: The parameters behind arguments whose graph its result does not continue.
    cuts_off: int = 0
    is_under_no_grad: bool = False
    #: The parameters that it used under ``no_grad``.
    leaves_out: int = 0
    #: Its result is no tensor, so nobody can tell what became of it.
    leaves_torch: bool = False
    #: Inside a ``Function``, the parameters used there so far, and the ``Function``'s call.
    hides: int = 0
    function_call: Place | None = None


def ancestors(operations: Iterable[Operation]) -> set[Operation]:
    """These operations, and all that they were computed from."""
    return set(reachable(operations, lambda operation: operation.inputs))
