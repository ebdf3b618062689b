"""Finds what a model keeps in its attributes, and saves what its containers hold."""

import dataclasses
from collections import OrderedDict, UserList, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

#: Only their own methods are used. A subclass's may refuse, reorder or evict.
CONTAINERS = OrderedDict, dict, list, deque, set


def holdings_of(model: nn.Module) -> list[Any]:
    """Each module's table of attributes, and all that lies in it at any depth."""
    # DDP's attributes mirror its reducer, which cannot be turned back.
    waiting = [
        vars(module)
        for module in model.modules()
        if not isinstance(module, DistributedDataParallel)
    ]
    found = {}
    while waiting:
        value = waiting.pop()
        if id(value) not in found:
            found[id(value)] = value
            waiting += members_of(value)
    return list(found.values())


def members_of(value: Any) -> list[Any]:
    """Other objects stay shut: a trainer or a logger leads to the whole program."""
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CONTAINERS):
        return contents_of(value)
    is_record = dataclasses.is_dataclass(type(value))
    is_holder = is_record or isinstance(value, Mapping | UserList | SimpleNamespace)
    if is_holder and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
        return [vars(value)]
    return []


def base_of(container: Any) -> Any:
    return next(base for base in CONTAINERS if isinstance(container, base))


def contents_of(container: Any) -> list[Any]:
    """Of a dict, its pairs of a key and a value."""
    base = base_of(container)
    return list(
        base.items(container)
        if isinstance(container, dict)
        else base.__iter__(container)
    )


class SavedContainer:
    def __init__(self, container: Any) -> None:
        self.container = container
        self.base = base_of(container)
        self.contents = contents_of(container)

    def has_changed(self) -> bool:
        if self.base.__len__(self.container) != len(self.contents):
            return True
        if not self.contents:  # as most of a module's tables are
            return False
        pairs = zip(contents_of(self.container), self.contents)
        if isinstance(self.container, dict):
            return any(
                key is not old_key or value is not old_value
                for (key, value), (old_key, old_value) in pairs
            )
        return any(new is not old for new, old in pairs)

    def restore(self) -> None:
        """One that is as it was is left alone, since torch may be going through it."""
        if not self.has_changed():
            return
        self.base.clear(self.container)
        if isinstance(self.container, dict):
            for key, value in self.contents:
                self.base.__setitem__(self.container, key, value)
        elif isinstance(self.container, set):
            set.update(self.container, self.contents)
        else:
            self.base.extend(self.container, self.contents)
