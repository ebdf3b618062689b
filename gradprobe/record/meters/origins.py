"""The operation that makes a NaN or an infinity, or that turns a gradient into zeros.

The first NaN ruins the weights, so a closer look at the next step comes too late. The few
operations that can fail are therefore read at every recorded step, if a graph has any.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...data import Event
from ...data.evidence.non_finite import Failure, Origin
from ...data.evidence.stops import EmptyCalls, ZeroGradient
from ..forward.graph import Graph, Node
from ..forward.graph.failures import Kept, first_failure, read_kept
from ..forward.graph.marks import ParameterSets
from ..forward.graph.passages import Passage, read_factors, read_gradients
from ..forward.graph.places import Places, Spot, fingerprint_of, spot_of
from ..forward.graph.suspects import BULK, suspects_in, with_lead_up
from ..forward.tracing.origins import traced_origin
from ..measuring.gauge import on_host
from ..passes import BackwardPass, Request
from .activation import Activation
from .base import Meter, Observed
from .close_look import TRACE, CloseLook
from .non_finite import MOST_SEARCHES, NonFinite, first_bad_call

MOST_ZEROS = 4


@dataclass
class Noted:
    """What was read of one backward pass."""

    kept: list[Kept] = field(default_factory=list)
    #: Whether ``kept`` has every node of the graph.
    is_whole: bool = False
    #: In the order in which they ran.
    passages: list[Passage] = field(default_factory=list)
    parameters: ParameterSets | None = None


class Origins(Meter):
    needs = (Activation, CloseLook, NonFinite)

    def start(self) -> None:
        self.places = Places()
        self.handles: list[Any] = []
        self.steps_seen = 0
        self.has_suspects = False
        self.searches = 0
        self.last_loss_was_bad = False
        #: Nodes whose gradient was not finite in a step that came to no harm.
        self.harmless: set[Spot] = set()
        self.last_origin: Origin | None = None
        #: The latest origin whose line a traced graph may yet tell.
        self.unplaced: tuple[Origin, Spot] | None = None
        self.reported_zeros: list[ZeroGradient] = []

    # Reading

    def pass_begins(self, backward: BackwardPass, request: Request) -> None:
        self.remove_hooks()  # of a pass that raised
        if not backward.recorded or backward.is_repeat or not request.roots:
            return
        is_traced = TRACE in backward.notes
        searches = self.wants_search(backward, request)
        may_have_changed = self.steps_seen.bit_count() == 1
        if not (is_traced or searches or self.has_suspects or may_have_changed):
            return
        noted = backward.notes[self] = Noted(is_whole=searches)
        with Graph(request.roots) as graph:
            fingerprint = fingerprint_of(graph, self.loop.names_by_id)
            suspects = suspects_in(graph)
            self.has_suspects |= bool(suspects)
            if searches:
                self.searches += 1
                to_read = graph.in_forward_order()
            elif on_host(request.roots[0]):  # there, the loss is known to be finite
                to_read = []
            else:
                to_read = with_lead_up(graph, suspects)
            for node in to_read:
                noted.kept.append(
                    read_kept(node, spot_of(node, fingerprint), self.gauge)
                )
            if is_traced:
                self.places.learn(graph, fingerprint)
                noted.parameters = backward.notes[TRACE].parameters
            for node in self.nodes_to_follow(graph) if is_traced else suspects:
                self.follow(node, spot_of(node, fingerprint), noted)

    def wants_search(self, backward: BackwardPass, request: Request) -> bool:
        if not request.losses or self.searches >= MOST_SEARCHES:
            return False
        if on_host(request.losses[0]):
            return not all(math.isfinite(each.value) for each in backward.losses)
        return self.last_loss_was_bad

    def nodes_to_follow(self, graph: Graph) -> list[Node]:
        """Any trace after the first step's is made because something went wrong."""
        skipped = BULK if self.steps_seen == 0 else set()
        nodes = [node for node in graph.nodes if any(node.inputs)]
        return [node for node in nodes if node.operation not in skipped]

    def follow(self, node: Node, spot: Spot, noted: Noted) -> None:
        passage = Passage(spot, [each is not None for each in node.inputs])
        if noted.parameters:
            behind = noted.parameters.behind
            passage.behind = [
                behind(each.function) if each else 0 for each in node.inputs
            ]
            passage.factors = read_factors(node, self.gauge)
        hook = partial(self.guard, self.node_ran, passage, noted)
        self.handles.append(node.function.register_hook(hook))

    def node_ran(
        self,
        passage: Passage,
        noted: Noted,
        passed_on: tuple[Tensor | None, ...],
        given: tuple[Tensor | None, ...],
    ) -> None:
        read_gradients(passage, given, passed_on, self.gauge)
        noted.passages.append(passage)

    def pass_ended(self, backward: BackwardPass) -> None:
        self.remove_hooks()

    def stop(self) -> None:
        self.remove_hooks()

    def remove_hooks(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    # Judging

    def events(self, observed: Observed) -> Iterator[Event]:
        self.steps_seen += 1
        self.last_loss_was_bad = not all(map(math.isfinite, observed.losses()))
        notes = [each.notes[self] for each in observed.backwards if self in each.notes]
        passages = [passage for noted in notes for passage in noted.passages]
        yield from self.late_origin()
        found: list[Failure | Origin] = []
        if self.last_loss_was_bad:
            for backward in filter(has_bad_loss, observed.backwards):
                found += self.forward_origin(backward)
        elif observed.has_finite_gradients():
            self.harmless.update(each.spot for each in passages if each.spoils())
        else:
            found += self.backward_origin(passages)
        yield from (each for each in found if isinstance(each, Failure))
        origin = next((each for each in found if isinstance(each, Origin)), None)
        if origin and not is_repeat(origin, self.last_origin):
            yield origin
        self.last_origin = origin
        yield from self.zeros(notes, observed)

    def forward_origin(self, backward: BackwardPass) -> Iterator[Failure | Origin]:
        noted = backward.notes.get(self) or Noted()
        culprit = first_failure(noted.kept)
        bad_from = first_bad_call(backward.forwards.passes)
        # Nodes save only some of their arguments. The layers' outputs tell of others.
        is_first = culprit and (bad_from is None or culprit.kept.number < bad_from)
        if culprit and (is_first or noted.is_whole):
            yield Failure(cause=culprit.cause)
        if TRACE in backward.notes and (origin := traced_origin(backward.notes[TRACE])):
            yield origin
        elif culprit and is_first and culprit.cause != "target":
            saves_its_argument = culprit.cause in ("log", "acos")
            yield self.origin_at(culprit.kept.spot, False, saves_its_argument or None)

    def backward_origin(self, passages: list[Passage]) -> Iterator[Origin]:
        for passage in passages:
            if passage.spoils() and passage.spot not in self.harmless:
                yield self.origin_at(passage.spot, True, arguments_finite=True)
                return

    def origin_at(
        self, spot: Spot, in_backward: bool, arguments_finite: bool | None
    ) -> Origin:
        operation, line = self.places.find(spot)
        origin = Origin(
            operation=operation,
            line=line,
            in_backward=in_backward,
            arguments_finite=arguments_finite,
        )
        self.unplaced = None if line else (origin, spot)
        return origin

    def late_origin(self) -> Iterator[Origin]:
        if self.unplaced is None:
            return
        (origin, spot), self.unplaced = self.unplaced, None
        operation, line = self.places.find(spot)
        if line:
            self.last_origin = dataclasses.replace(
                origin, operation=operation, line=line
            )
            yield dataclasses.replace(self.last_origin, is_late=True)

    def zeros(self, notes: list[Noted], observed: Observed) -> Iterator[Event]:
        zeroed = [name for name, norm in observed.norms.items() if norm == 0]
        if not zeroed:
            return
        found = [each for noted in notes for each in self.zeros_in(noted, zeroed)]
        found.sort(key=lambda each: not each.factor_is_zero)
        new = [
            e for n, e in enumerate(found) if e not in found[:n] + self.reported_zeros
        ]
        self.reported_zeros += new[:MOST_ZEROS]
        yield from new[:MOST_ZEROS]
        if names := empty_layers(observed):
            yield EmptyCalls(names=names)

    def zeros_in(self, noted: Noted, zeroed: list[str]) -> Iterator[ZeroGradient]:
        if noted.parameters is None:
            return
        members = noted.parameters.of(zeroed)
        for passage in noted.passages:
            for position in passage.zeroed_inputs():
                names = noted.parameters.names_in(passage.behind[position] & members)
                owners = [self.tree.owners[name].name for name in names]
                factor = passage.factors.get(position)
                if owners:
                    operation, line = self.places.find(passage.spot)
                    yield ZeroGradient(
                        names=list(dict.fromkeys(owners)),
                        operation=operation,
                        line=line,
                        factor_is_zero=factor.value == 0 if factor else None,
                    )


def is_repeat(origin: Origin, last: Origin | None) -> bool:
    if last is None or origin.in_backward != last.in_backward:
        return False
    return (origin.operation, origin.line) == (last.operation, last.line)


def has_bad_loss(backward: BackwardPass) -> bool:
    return not all(math.isfinite(each.value) for each in backward.losses)


def empty_layers(observed: Observed) -> list[str]:
    sizes: dict[str, list[int]] = {}
    for key, calls in observed.calls.by_key.items():
        for call in calls:
            for meter, note in call.notes.items():
                if isinstance(meter, Activation) and note:
                    sizes.setdefault(key.name, []).extend(size for _, size in note)
    return [name for name in sizes if not any(sizes[name])]
