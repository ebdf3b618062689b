"""Finds and replaces the tensors in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

from torch import Tensor


def items_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MappingProxyType):
        return dict(value)
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name, None) for name in names}
    # By its attributes: asking a lazy configuration for an item runs the user's code.
    if isinstance(value, Mapping | SimpleNamespace):
        return getattr(value, "__dict__", {})
    return {}


def with_items(container: Any, items: dict[Any, Any], in_place: bool) -> Any:
    if isinstance(container, tuple):
        make = getattr(container, "_make", type(container))  # as for a named tuple
        return make(items.values())
    if isinstance(container, MappingProxyType):
        return MappingProxyType(items)
    old = items_of(container)
    changed = {key: item for key, item in items.items() if item is not old[key]}
    container = container if in_place else copy.copy(container)
    for key, item in changed.items():
        if isinstance(container, dict | list):
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # a dataclass may be frozen
    return container


def map_tensors(
    value: Any,
    change: Callable[[Tensor], Tensor],
    in_place: bool = False,
    outer: tuple[int, ...] = (),
) -> Any:
    """Apply ``change`` within containers. One that it alters is copied, unless ``in_place``.

    ``outer`` has the ids of the containers around it, since one may hold itself.
    """
    if isinstance(value, Tensor):
        return change(value)
    old = {} if id(value) in outer else items_of(value)
    outer = *outer, id(value)
    new = {key: map_tensors(item, change, in_place, outer) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    return with_items(value, new, in_place)


def each_tensor(
    value: Any, skipped: type | tuple = (), outer: tuple[int, ...] = ()
) -> Iterator[Tensor]:
    """One that stands in two places comes twice. ``skipped`` containers stay shut."""
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in outer and not isinstance(value, skipped):
        for item in items_of(value).values():
            yield from each_tensor(item, skipped, (*outer, id(value)))


def tensors_in(value: Any, skipped: type | tuple = ()) -> list[Tensor]:
    """Each comes once."""
    if isinstance(value, Tensor):
        return [value]
    return list({id(each): each for each in each_tensor(value, skipped)}.values())
