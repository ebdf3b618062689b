"""Finds trainable tensors that a model holds but ``parameters()`` does not list."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

COLLECTIONS = dict, list, tuple, set


def unregistered(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    registered = *model.parameters(), *model.buffers(), *model.modules()
    seen = set(map(id, registered))

    def visit(name: str, value: object) -> None:
        if isinstance(value, Tensor):
            leaf = leaf_behind(value)
            if leaf is not None and leaf.requires_grad and id(leaf) not in seen:
                seen.add(id(leaf))
                found[name] = leaf
        elif may_hold_tensors(value) and id(value) not in seen:
            seen.add(id(value))
            for inner_name, inner_value in contents(name, value):
                visit(inner_name, inner_value)

    for module_name, module in model.named_modules():
        for name, value in vars(module).items():
            if may_hold_tensors(value):
                visit(f"{module_name}.{name}".lstrip("."), value)
    return found


def may_hold_tensors(value: object) -> bool:
    """Most of a module's attributes are empty tables of hooks."""
    if isinstance(value, COLLECTIONS):
        return len(value) > 0
    return isinstance(value, (Tensor, nn.Module))


def contents(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, nn.Module):
        for key, item in [*value.named_parameters(), *vars(value).items()]:
            yield f"{name}.{key}", item
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}[{key!r}]", item
    elif isinstance(value, list | tuple | set):
        for index, item in enumerate(value):
            yield f"{name}[{index}]", item


def leaf_behind(tensor: Tensor) -> Tensor | None:
    """The tensor if it is a leaf, or the one leaf that it was made from, as by ``.to()``."""
    if tensor.is_leaf:
        return tensor
    node: Any = tensor.grad_fn
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
