"""A model's modules and parameters: which are layers, and the order of their rows."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data import Key, Selection
from ...data.matching import picked_by, rules_of
from .. import _torch


@dataclass(eq=False, slots=True)
class Part:
    """A module that can be called, with the parameters that it is nearest to."""

    name: str
    module: nn.Module
    parent: "Part | None"
    parameters: list[str] = field(default_factory=list)

    def lineage(self) -> list["Part"]:
        """The model, and so on down to this part."""
        return [*(self.parent.lineage() if self.parent else []), self]


class Home(NamedTuple):
    """Where a parameter is registered."""

    table: dict[str, Any]
    attribute: str


class Tree:
    def __init__(self, model: nn.Module, include: Selection) -> None:
        self.rules = None if include is None else rules_of(include, "include")
        self.root = Part("", model, None)
        self.parts = {"": self.root}
        self.read()
        for rule in self.rules or []:
            if not self.picked_by(rule):
                examples = ", ".join(map(repr, list(self.parts)[1:9]))
                raise ValueError(
                    f"include={rule!r} matches no module with a forward. "
                    f"Names begin: {examples}"
                )

    def read(self) -> None:
        model = self.root.module
        modules = dict(model.named_modules(remove_duplicate=False))
        earlier, self.parts = self.parts, {"": self.root}
        for name, module in model.named_modules():
            if name and can_be_a_layer(name, module):
                part = earlier.get(name)
                if part is None or part.module is not module:
                    part = Part(name, module, None)
                part.parent = self.part_above(name)
                self.parts[name] = part
        self.by_module = {id(part.module): part for part in self.parts.values()}
        for part in self.parts.values():
            part.parameters = []

        self.owners: dict[str, Part] = {}
        self.homes: dict[str, Home] = {}
        #: The further homes of tied parameters, each with the name of the first.
        self.other_homes: list[tuple[Home, str]] = []
        first_names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            _, table = _torch.children_and_parameters(modules[path])
            if first_names.setdefault(id(parameter), name) != name:
                self.other_homes.append(
                    (Home(table, attribute), first_names[id(parameter)])
                )
                continue
            self.homes[name] = Home(table, attribute)
            self.owners[name] = self.part_above(name)
            self.owners[name].parameters.append(name)
        self.tied = {name for _, name in self.other_homes}

        #: The layers that ``include=`` picks. Without it, each call that calls no child.
        self.chosen: set[Part] | None = None
        if self.rules is not None:
            self.chosen = {part for rule in self.rules for part in self.picked_by(rule)}
        candidates = self.leaves() if self.chosen is None else self.chosen
        #: The layers that have a row even if they are never called.
        self.expected = {part for part in candidates if not is_inside_attention(part)}
        self.take_snapshot()

    # A model that changes

    def take_snapshot(self) -> None:
        tables = [
            _torch.children_and_parameters(module)
            for module in self.root.module.modules()
            if not isinstance(module, torch.jit.ScriptModule)  # it cannot change
        ]
        self.child_tables = [children for children, _ in tables]
        self.parameter_tables = [parameters for _, parameters in tables]
        self.children_then = list(map(dict, self.child_tables))
        self.slots_then = self.slots()
        self.entries_then: list[object] | None = None

    def slots(self) -> list[tuple[int, str]]:
        """Where there is a parameter. A missing bias is registered as None."""
        return [
            (id(table), name)
            for table in filter(None, self.parameter_tables)
            for name in table
            if table[name] is not None
        ]

    def has_changed(self) -> bool:
        return (
            self.child_tables != self.children_then or self.slots() != self.slots_then
        )

    def entries(self) -> list[object]:
        """Each name in the tables of parameters, and then what each stands for."""
        tables = list(filter(None, self.parameter_tables))
        return [*chain(*tables), *chain(*map(dict.values, tables))]

    def note_objects(self) -> None:
        self.entries_then = self.entries()

    def holds_same_objects(self) -> bool:
        """Since they were noted. This is asked at every step, and so is kept quick."""
        if self.entries_then is None or self.child_tables != self.children_then:
            return False
        entries = self.entries()
        is_as_long = len(entries) == len(self.entries_then)
        return is_as_long and all(map(operator.is_, entries, self.entries_then))

    def ties_have_changed(self, parameters: dict[str, Tensor]) -> bool:
        if len(set(map(id, parameters.values()))) < len(parameters):
            return True
        return any(
            table[attribute] is not parameters.get(name)
            for (table, attribute), name in self.other_homes
        )

    def read_again(self) -> tuple[list[str], list[str]]:
        """Returns the names of the layers and parameters that came, and that went."""
        if self.is_only_wrapped():
            self.take_snapshot()
            return [], []
        parts = self.parts
        owners = self.owners
        self.read()
        added = names_beyond(self.parts, parts) + names_beyond(self.owners, owners)
        removed = names_beyond(parts, self.parts) + names_beyond(owners, self.owners)
        return added, removed

    def is_only_wrapped(self) -> bool:
        """As by ``torch.compile``. The rows then keep their names."""
        if not self.has_changed():
            return False
        modules = list(self.root.module.modules())
        if not self.by_module.keys() <= set(map(id, modules)):
            return False
        has_new_leaf = any(
            id(module) not in self.by_module and not list(module.children())
            for module in modules
        )
        homes = self.homes.values()
        known = {id(table[name]) for table, name in homes if name in table}
        now = set(map(id, self.root.module.parameters()))
        return not has_new_leaf and known == now and len(known) == len(homes)

    # Looking things up

    def part_above(self, name: str) -> Part:
        name = name.rpartition(".")[0]
        return self.parts[name] if name in self.parts else self.part_above(name)

    def leaves(self) -> set[Part]:
        parts = self.parts.values()
        parents = {part.parent for part in parts if not is_inside_attention(part)}
        return {part for part in parts if part not in parents}

    def picked_by(self, rule: str | type) -> list[Part]:
        classes = {name: class_names(part.module) for name, part in self.parts.items()}
        parts = [self.parts[name] for name in picked_by(rule, classes)]
        if isinstance(rule, type):  # here we can tell two classes of one name apart
            return [part for part in parts if isinstance(part.module, rule)]
        return parts

    def parameters(self) -> dict[str, Tensor]:
        """Looked up afresh, since sharding or loading may replace a parameter."""
        found = {}
        for name, (table, attribute) in self.homes.items():
            parameter = table[attribute]
            if isinstance(parameter, Tensor) and parameter.is_leaf:
                found[name] = parameter
        return found

    def release(self) -> None:
        """Let go of the model, though a graph that we hooked may outlive the block."""
        self.homes.clear()
        self.other_homes.clear()
        self.child_tables.clear()
        self.children_then.clear()
        self.parameter_tables.clear()
        self.slots_then.clear()
        self.entries_then = None
        self.by_module.clear()
        for part in self.parts.values():
            del part.module

    def arrange(self, calls: dict[tuple[Part, int], bool]) -> list[Key]:
        """Rows in forward order, from each call and whether it was a layer's."""
        keys: dict[Key, None] = {}
        called = {part for part, _ in calls}
        layers = {part for (part, _), is_layer in calls.items() if is_layer}

        def add_parameters(parts: Iterable[Part]) -> None:
            for part in parts:
                keys.update((Key("parameter", name), None) for name in part.parameters)

        held_by: dict[Part, list[Part]] = {}  # what a layer holds but never calls
        for part in self.parts.values():
            holders = [above for above in part.lineage() if above in layers]
            if holders and part not in called:
                held_by.setdefault(holders[-1], []).append(part)
        for (part, number), is_layer in calls.items():
            if number == 0:
                add_parameters(part.lineage() + held_by.get(part, []))
            if is_layer:
                keys[Key("output", part.name, number)] = None
        accounted_for = called.union(*held_by.values())
        for part in self.parts.values():
            add_parameters([part])
            if part in self.expected and part not in accounted_for:
                keys[Key("output", part.name)] = None
        return list(keys)


def names_beyond(parts: dict[str, Part], others: dict[str, Part]) -> list[str]:
    return [name for name, part in parts.items() if others.get(name) is not part]


def can_be_a_layer(name: str, module: nn.Module) -> bool:
    """A ModuleList is never called, and a parametrization computes a weight."""
    forward = getattr(module, "forward", None)  # a TorchScript container has none
    has_forward = getattr(forward, "__func__", forward) not in (None, nn.Module.forward)
    return has_forward and "parametrizations" not in name.split(".")


def is_inside_attention(part: Part) -> bool:
    """Attention uses the weights of its ``out_proj`` without calling it."""
    return bool(part.parent and isinstance(part.parent.module, nn.MultiheadAttention))


def class_names(module: nn.Module) -> list[str]:
    return [each.__name__ for each in type(module).__mro__ if each is not object]
