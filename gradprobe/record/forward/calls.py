"""Decides which module calls belong to a step: those that its gradients reached."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from ...data import Key
from ..passes import Arrival, BackwardPass, Call, ForwardPass
from .layers import Part, Tree


@dataclass
class Calls:
    """The module calls that belong to one step."""

    #: Each layer call by its part and number, with one entry for each micro-batch.
    #: The list is empty for a call that was not a layer's.
    by_place: dict[tuple[Part, int], list[Call]] = field(default_factory=dict)
    arrivals: dict[Call, list[tuple[BackwardPass, Arrival]]] = field(
        default_factory=dict
    )
    passes: list[ForwardPass] = field(default_factory=list)
    untracked: set[Part] = field(default_factory=set)
    #: The parameters that the step's backward passes added to.
    reached: set[str] = field(default_factory=set)
    #: Parts that joined the model too late to be hooked.
    unhooked: set[str] = field(default_factory=set)
    only_autograd_grad: bool = False
    #: Following the layers has been switched off.
    are_unknown: bool = False

    @cached_property
    def by_key(self) -> dict[Key, list[Call]]:
        """The layers' calls, in forward order."""
        return {
            Key("output", part.name, number): calls
            for (part, number), calls in self.by_place.items()
            if calls
        }


def collect_calls(backwards: list[BackwardPass], tree: Tree) -> Calls:
    arrivals = defaultdict(list)
    for backward in backwards:
        for arrival in backward.arrivals:
            arrivals[arrival.call].append((backward, arrival))
    forwards = [backward.forwards for backward in backwards]
    # A pass that no gradient reached was for validation, unless there is no other.
    passes = sorted({call.forward for call in arrivals}, key=lambda each: each.serial)
    passes = passes or [each for between in forwards for each in between.passes]

    calls = Calls(arrivals=dict(arrivals), passes=passes)
    calls.reached = set().union(*(backward.reached for backward in backwards))
    calls.unhooked = set().union(*(between.unhooked for between in forwards))
    calls.untracked = set().union(*(between.untracked for between in forwards))
    reached_parts = {call.part for call in arrivals}
    for forward in passes:
        add_pass(calls, forward, reached_parts)
    for part, number in list(calls.by_place):
        if tree.parts.get(part.name) is not part:  # it has left the model since
            del calls.by_place[part, number]
    return calls


def add_pass(calls: Calls, forward: ForwardPass, reached_parts: set[Part]) -> None:
    numbers: Counter[Part] = Counter()
    for part, call in forward.calls:
        # Where no call of the model marks off the passes, this tells validation apart.
        is_validation = part in reached_parts and call not in calls.arrivals
        if is_validation and not forward.is_model_call:
            continue
        place = calls.by_place.setdefault((part, numbers[part]), [])
        numbers[part] += 1
        if call is not None:
            place.append(call)
