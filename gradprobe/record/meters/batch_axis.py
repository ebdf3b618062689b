"""Attention and recurrent layers that run along the batch, in place of the sequence."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ...data import Event
from ...data.evidence.graph import SwappedAxes
from ...inspection.containers import tensors_in
from ..forward.batches import SEQUENCE_LAYERS
from ..forward.graph import Graph, identify
from ..forward.graph.axes import Axes, sign_of_swap
from ..passes import BackwardPass, Call
from .base import Observed
from .occasional import Occasional


class Seen(NamedTuple):
    """The shapes of a call's first argument and result, and the node that made that."""

    given: tuple[int, ...]
    result: tuple[int, ...]
    node: object


class BatchAxis(Occasional):
    last_look = 1

    def start(self) -> None:
        super().start()
        self.found: Event | None = None

    def read_output(self, call: Call, args: tuple, output: Any) -> Seen | None:
        if not self.is_looking or not (results := tensors_in(output)):
            return None
        node = results[0].grad_fn
        identity = None if node is None else identify(node)
        return Seen(shape_of(args[0] if args else None), shape_of(results[0]), identity)

    def read_loss(self, backward: BackwardPass, losses: list[Tensor]) -> None:
        if not self.is_looking or self.found:
            return
        for forward in backward.forwards.passes:
            calls = [call for _, call in forward.calls if call and call.notes.get(self)]
            if suspects := self.suspects(calls):
                tracked = [call for call in calls if call.notes[self].node]
                layers = {call.notes[self].node: call.part for call in tracked}
                with Graph(losses, layers) as graph:
                    self.examine(graph, suspects)
                return  # further passes have the same shapes

    def suspects(self, calls: list[Call]) -> dict[Call, Axes]:
        """Layers that run along the data's first axis, as a time-first model's do too."""
        given = (call.notes[self].given for call in calls)
        data = next((shape for shape in given if len(shape) > 1), None)
        found = {}
        for call in calls:
            module = call.part.module
            shape = call.notes[self].result
            if not (data and isinstance(module, SEQUENCE_LAYERS) and len(shape) == 3):
                continue
            if module.batch_first:
                axes = Axes(time=shape[1], batch=shape[0])
            else:
                axes = Axes(time=shape[0], batch=shape[1])
            is_telling = axes.time != axes.batch and min(axes) > 1
            if is_telling and data[0] == axes.time and axes.batch in data[1:]:
                found[call] = axes
        return found

    def examine(self, graph: Graph, suspects: dict[Call, Axes]) -> None:
        outputs = {identify(node.function): node for node in graph.nodes if node.layer}
        for call, axes in suspects.items():
            output = outputs.get(call.notes[self].node)
            if output and (sign := sign_of_swap(graph, output, axes)):
                alike = [each.part.name for each in suspects if suspects[each] == axes]
                self.found = SwappedAxes(
                    names=list(dict.fromkeys(alike)),
                    sign=sign,
                    batch_first=bool(call.part.module.batch_first),
                    time=axes.time,
                    batch=axes.batch,
                )
                return

    def report(self, observed: Observed) -> Iterator[Event]:
        if self.found:
            yield self.found
        self.found = None


def shape_of(value: Any) -> tuple[int, ...]:
    has_shape = isinstance(value, Tensor) and not value.is_nested
    return tuple(value.shape) if has_shape else ()
