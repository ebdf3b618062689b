"""What we note on autograd's nodes. It lives in ``node.metadata``, and dies with them."""

from typing import Any, NamedTuple

from ....data import SourceLine
from ....inspection.graphs import earlier_nodes

IDENTITY = "gradprobe.identity"
PLACE = "gradprobe.place"


class Place(NamedTuple):
    """A call in the user's code. One call may make many nodes."""

    #: By the name that a user types, such as "cross_entropy".
    operation: str
    line: SourceLine | None


def identify(function: Any) -> object:
    """Stands for a node without keeping it. Its number cannot: each thread counts alone."""
    return function.metadata.setdefault(IDENTITY, object())


class ParameterSets:
    """Sets of a model's parameters, as whole numbers with one bit for each."""

    def __init__(self, names_by_id: dict[int, str]) -> None:
        self.by_name = {name: 1 << n for n, name in enumerate(names_by_id.values())}
        self.by_id = {each: self.by_name[name] for each, name in names_by_id.items()}
        self.key = object()

    def of(self, names: list[str]) -> int:
        return sum(self.by_name.get(name, 0) for name in names)

    def names_in(self, members: int) -> list[str]:
        return [name for name, bit in self.by_name.items() if members & bit]

    def behind(self, root: Any) -> int:
        """The parameters that a gradient at this node would reach."""
        stack = [root]
        while stack:
            function = stack.pop()
            if self.known(function) is not None:
                continue
            earlier = earlier_nodes(function)
            waiting = [each for each in earlier if self.known(each) is None]
            if waiting:
                stack += [function, *waiting]
                continue
            members = 0
            for each in earlier:
                members |= self.known(each) or 0
            function.metadata[self.key] = members
        return self.known(root) or 0

    def known(self, function: Any) -> int | None:
        if function.name().endswith("AccumulateGrad"):  # it may outlive the graph
            return self.by_id.get(id(function.variable), 0)
        return function.metadata.get(self.key)
