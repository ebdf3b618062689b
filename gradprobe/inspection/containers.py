"""Finds and replaces the tensors in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def items_of(value: Any) -> dict[Any, Any]:
    """Other mappings stay shut: reading a lazy configuration runs the user's code."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, UserDict):  # as from a tokenizer
        return value.data
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name, None) for name in names}
    return {}


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        make = getattr(container, "_make", type(container))  # as for a named tuple
        return make(items.values())
    container = copy.copy(container)
    for key, item in items.items():
        if isinstance(container, dict | UserDict | list):
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # the dataclass may be frozen
    return container


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply ``change`` within containers, copying only those that it alters."""
    if isinstance(value, Tensor):
        return change(value)
    old = items_of(value)
    new = {key: map_tensors(item, change) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    return with_items(value, new)


def each_tensor(value: Any, skipped: type | tuple = ()) -> Iterator[Tensor]:
    """One that stands in two places comes twice. ``skipped`` containers stay shut."""
    if isinstance(value, Tensor):
        yield value
    elif not isinstance(value, skipped):
        for item in items_of(value).values():
            yield from each_tensor(item, skipped)


def tensors_in(value: Any, skipped: type | tuple = ()) -> list[Tensor]:
    """Each comes once."""
    if isinstance(value, Tensor):
        return [value]
    return list({id(each): each for each in each_tensor(value, skipped)}.values())
