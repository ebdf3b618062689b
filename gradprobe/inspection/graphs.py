"""Walks back through a graph: autograd's, or one of traced operations."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .containers import tensors_in

Item = TypeVar("Item")


def reachable(
    starts: Iterable[Item], parents_of: Callable[[Item], Iterable[Item]]
) -> dict[Item, None]:
    """These and all that they were made from, as a set that keeps its order."""
    found = dict.fromkeys(starts)
    waiting = list(found)
    while waiting:
        for parent in parents_of(waiting.pop()):
            if parent not in found:
                found[parent] = None
                waiting.append(parent)
    return found


def earlier_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def nodes_behind(output: Any) -> dict[Any, None]:
    nodes = [each.grad_fn for each in tensors_in(output) if each.grad_fn is not None]
    return reachable(nodes, earlier_nodes)
