"""A history, with the summaries that several rules need."""

import math
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..data import Event, History, Key, Status, Step, Table
from ..data.evidence.graph import Feeds, Outline
from ..data.evidence.layers import ModelChanged
from ..data.evidence.loop import LoopCall, LoopOrder
from . import thresholds as limit

Item = TypeVar("Item")
Kind = TypeVar("Kind", bound=Event)
#: Rows with these took no part in the step.
ABSENT = {Status.NEVER_CALLED, Status.RESTING}


class Case:
    def __init__(self, history: History) -> None:
        self.history = history
        self.facts = history.facts
        self.steps = history.all_steps
        self.keys = history.keys
        self.is_watched = self.facts.recorded_by == "watch"
        self.statuses = history.matrix("status", self.keys)

        #: The steps with NaN or infinity in the loss or in a gradient.
        self.broken = self.find_broken()
        #: The first of them that reached the weights: no scaler was there to skip it.
        self.ruin = next(filter(reaches_weights, self.broken), None)
        end = self.ruin.number if self.ruin else math.inf
        broken = {step.number for step in self.broken}
        #: The finite steps before that, and those of them that have a table.
        self.sound = [
            s for s in self.steps if s.number < end and s.number not in broken
        ]
        self.recorded = [step for step in self.sound if step.table is not None]
        self.recent = self.recorded[-limit.RECENT_STEPS :]

        self.by_kind: dict[type, list[tuple[Step, Any]]] = defaultdict(list)
        for step in self.steps:
            for event in step.events:
                self.by_kind[type(event)].append((step, event))

    def events(self, kind: type[Kind]) -> list[tuple[Step, Kind]]:
        return self.by_kind[kind]

    def calls_at(self, step: Step) -> list[LoopCall]:
        """The loop's calls that led to a step. Empty if they were not recorded."""
        orders = self.events(LoopOrder)
        known = bisect_right(orders, step.number, key=lambda each: each[0].number)
        return orders[known - 1][1].calls if known else []

    def find_broken(self) -> list[Step]:
        has_bad_row = (self.statuses == Status.NON_FINITE).any(axis=1).tolist()
        numbers = {
            s.number for s, bad in zip(self.history.recorded, has_bad_row) if bad
        }
        return [
            step
            for step in self.steps
            if step.number in numbers or is_bad(step.loss) or is_bad(step.norm)
        ]

    # Rows

    @cached_property
    def seen(self) -> dict[tuple[str, str], set[Status]]:
        """By kind and name, the statuses of the steps in which it took part."""
        return self.collect(self.statuses)

    @cached_property
    def seen_lately(self) -> dict[tuple[str, str], set[Status]]:
        return self.collect(self.matrix("status", self.keys, self.recent))

    @cached_property
    def kinds_reached(self) -> set[str]:
        """Of "output" and "parameter", those of which any row ever had a gradient."""
        return {
            kind
            for (kind, _), statuses in self.seen.items()
            if any(status.has_norm for status in statuses)
        }

    def collect(self, statuses: np.ndarray) -> dict[tuple[str, str], set[Status]]:
        found: dict[tuple[str, str], set[Status]] = {
            key[:2]: set() for key in self.keys
        }
        for status in set(Status) - ABSENT:
            for place in np.flatnonzero((statuses == status).any(axis=0)):
                found[self.keys[place][:2]].add(status)
        return found

    def matrix(self, quantity: str, keys: list[Key], steps: list[Step]) -> np.ndarray:
        return self.history.matrix(quantity, keys, list(map(table_of, steps)))

    def owner(self, parameter: str) -> str:
        """A parameter's layer, or its own name if its module is not a layer."""
        known = self.facts.parameters.get(parameter)
        has_layer = (
            known is not None and known.owner and known.owner in self.facts.types
        )
        return known.owner if known and has_layer else parameter

    def owners(self, parameters: list[str]) -> list[str]:
        return list(dict.fromkeys(map(self.owner, parameters)))

    def deprived(self, status: Status, lately: bool = False) -> list[str]:
        """Trainable parameters that always had this status, or whose layer's output did.

        The output counts because a weight penalty gives every parameter some gradient.
        """
        seen = self.seen_lately if lately else self.seen
        reached_unrecorded = set(self.facts.reached_unrecorded)
        names = []
        for (kind, name), statuses in seen.items():
            if kind == "parameter" and name not in reached_unrecorded:
                of_layer = seen.get(("output", self.owner(name)))
                by_layer = of_layer == {status} and Status.OK in statuses
                if statuses == {status} or by_layer:
                    names.append(name)
        return names

    @cached_property
    def not_optimized(self) -> set[str]:
        """Parameters that no optimizer holds, and that nothing else is seen to update."""
        keys = [Key("parameter", name) for name in self.facts.not_optimized]
        steps = [step for step in self.since_change if step.table is not None]
        recent = steps[-limit.RECENT_STEPS :]
        # A target network moves too, but by no gradient of its own.
        descends = self.matrix("update", keys, recent) > 0
        descends &= self.matrix("norm", keys, recent) > 0
        return {key.name for key, column in zip(keys, descends.T) if not column.any()}

    def moved(self, parameters: list[str], steps: list[Step]) -> list[str]:
        """Those that an update was seen to change, at any of these recorded steps."""
        keys = [Key("parameter", name) for name in parameters]
        has_moved = self.matrix("update", keys, steps) > 0
        return [name for name, column in zip(parameters, has_moved.T) if column.any()]

    @cached_property
    def trained_parameters(self) -> list[str]:
        """Those that get a gradient, and that are not known to lack an optimizer."""
        left_out = self.not_optimized
        return [
            name
            for (kind, name), statuses in self.seen.items()
            if kind == "parameter" and Status.OK in statuses and name not in left_out
        ]

    @cached_property
    def layers_with_parameters(self) -> set[str]:
        return {each.owner for each in self.facts.parameters.values()}

    @cached_property
    def zero_at_start(self) -> list[str]:
        """Whatever feeds one of these gets tiny gradients at first, and rightly so."""
        return [name for name in self.facts.began_zero if not self.facts.is_bias(name)]

    # The loss's graph

    @property
    def outlines(self) -> list[Outline]:
        return [outline for _, outline in self.events(Outline)]

    def operations_after(self, layer: str) -> list[str]:
        """The notable operations that read its output, up to the next layer's."""
        outlines = [outline.after for outline in self.outlines]
        return list(
            dict.fromkeys(w for after in outlines for w in after.get(layer, []))
        )

    @cached_property
    def heads(self) -> set[str]:
        """The layers with parameters that feed the loss."""
        return {name for outline in self.outlines for name in outline.heads}

    @cached_property
    def feeders(self) -> dict[str, list[str]]:
        """For each layer, those whose output it reads. Empty if that was not recorded."""
        merged: dict[str, list[str]] = defaultdict(list)
        for _, feeds in self.events(Feeds):
            for layer, read in feeds.reads.items():
                merged[layer] += read
        return dict(merged)

    @property
    def reaches_beyond(self) -> bool:
        """Whether the loss also runs through another model, or back to an input."""
        return any(outline.reaches_beyond for outline in self.outlines)

    # Optimizers that take turns

    @cached_property
    def takes_turns(self) -> bool:
        """Whether its steps serve different losses, as a GAN's do."""
        if any(step.discarded for step in self.steps):
            return True
        return bool((self.statuses == Status.RESTING).any())

    @cached_property
    def turns(self) -> dict[tuple[str, ...], "Case"]:
        """A case for each optimizer's steps, by its layers. If there is one, this case."""
        is_resting = self.statuses == Status.RESTING
        if not is_resting.any():
            return {(): self}
        is_parameter = np.array([key.kind == "parameter" for key in self.keys])
        ever_rests = is_resting.any(axis=0) & is_parameter
        is_in_turn = ever_rests & ~is_resting
        # Until a second optimizer steps, the first has had every turn.
        second = int(is_resting.any(axis=1).argmax())
        is_in_turn[:second] = ever_rests & is_resting[second]
        steps: dict[bytes, list[Step]] = defaultdict(list)
        for step, row in zip(self.history.recorded, is_in_turn):
            if self.ruin is None or step.number <= self.ruin.number:
                steps[row.tobytes()].append(step)
        turns = {}
        for row, of_turn in steps.items():
            places = np.flatnonzero(np.frombuffer(row, dtype=bool))
            layers = self.owners([self.keys[place].name for place in places])
            turns[tuple(layers)] = self.limited_to(of_turn)
        return turns

    def limited_to(self, steps: list[Step]) -> "Case":
        history = History()
        history.facts = self.facts
        for step in steps:
            history.append(step)
        part = Case(history)
        part.by_kind = self.by_kind  # many events are noted only when they change
        return part

    @cached_property
    def never_in_turn(self) -> list[str]:
        """Parameters whose optimizer steps only where ``every=`` passes over."""
        ever_rests = (self.statuses == Status.RESTING).any(axis=0)
        resting = {key.name for key, rests in zip(self.keys, ever_rests) if rests}
        return [name for name in self.facts.reached_unrecorded if name in resting]

    def steps_that_train(self, parameter: str) -> list[Step]:
        if parameter in self.never_in_turn:
            return []
        for layers, turn in self.turns.items():
            if self.owner(parameter) in layers:
                return turn.steps
        return self.steps

    @cached_property
    def resting_layers(self) -> set[str]:
        """In one turn's case, the layers that another optimizer trains."""
        rests = (self.statuses[-1] == Status.RESTING).tolist()
        names = [key.name for key, is_resting in zip(self.keys, rests) if is_resting]
        return set(self.owners(names))

    # The timeline

    @cached_property
    def since_change(self) -> list[Step]:
        """The sound steps since layers last came or went: a new head starts afresh."""
        changes = self.events(ModelChanged)
        start = changes[-1][0].number if changes else -1
        return [step for step in self.sound if step.number >= start]

    @cached_property
    def loss_ends(self) -> tuple[float, float] | None:
        """The typical loss at the start and at the end, if it is always above 0."""
        losses = [step.loss for step in self.since_change if step.loss is not None]
        if len(losses) < 2 or min(losses) < 0 or losses[0] == 0:
            return None
        first = losses[: max(1, min(3, len(losses) // 4))]
        last = losses[-max(1, min(50, len(losses) // 4)) :]
        return float(np.median(first)), float(np.median(last))

    @property
    def is_learning(self) -> bool:
        ends = self.loss_ends
        return ends is not None and ends[1] < limit.LEARNING * ends[0]

    @property
    def is_stalled(self) -> bool:
        """A game's loss, or one that can be negative, does not tell."""
        return not (self.loss_ends is None or self.is_learning or self.takes_turns)

    @cached_property
    def is_warming_up(self) -> bool:
        """Whether the rate is still rising when the history ends."""
        rates = [step.lr for step in self.steps if step.lr is not None]
        return (
            rates[-1:] == [0]
            if len(rates) == 1
            else bool(rates) and rates[-1] > rates[-2]
        )


def table_of(step: Step) -> Table:
    assert step.table is not None
    return step.table


def is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def reaches_weights(step: Step) -> bool:
    if step.scale or step.updated_by == []:
        return False
    return step.norm is None or is_bad(step.norm)


def spread(items: list[Item], most: int) -> list[Item]:
    """Evenly spaced items, with both ends."""
    if len(items) <= most:
        return items
    return [items[place] for place in np.linspace(0, len(items) - 1, most, dtype=int)]
