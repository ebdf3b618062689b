"""What the loss's graph shows: how the loss is put together, and what lies between layers."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ...data import Event, SourceLine
from ...data.evidence.graph import Broadcast, LossInput, Saturation, TargetRange
from ...inspection.containers import tensors_in
from .. import _torch
from ..forward.graph import (
    Graph,
    Node,
    binary_targets,
    broadcasts,
    feeds,
    identify,
    misfed_losses,
    outline,
    stale_copies,
)
from ..measuring.extents import Extent, extent_of, is_readable
from ..measuring.gauge import Reading
from ..passes import BackwardPass, Call
from .base import Observed
from .close_look import WANTS_TRACE
from .dead_units import SIGMOID_EDGE, TANH_EDGE
from .occasional import Occasional

PASSES_A_STEP = 3  # further micro-batches have the same graph


class LossGraph(Occasional):
    in_recorder = True

    def start(self) -> None:
        super().start()
        self.passes_read = 0
        self.found: list[Event] = []
        self.reported: list[Event] = []
        self.saturated: dict[tuple[str, str], list[Reading]] = defaultdict(list)
        #: For each binary cross-entropy, what feeds it, its line, and its targets' ends.
        self.target_ranges: list[tuple[list[str], SourceLine | None, Extent]] = []

    def read_output(self, call: Call, args: tuple, output: Any) -> list[object] | None:
        """What stands for the nodes that made the output."""
        # With no optimizer, a step's forward pass comes before the last step has ended.
        if not (self.is_looking or (self.steps_seen + 1).bit_count() == 1):
            return None
        tensors = tensors_in(output)
        tensors += [base for base in map(_torch.base, tensors) if base is not None]
        nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        return list(map(identify, nodes))

    def read_loss(self, backward: BackwardPass, losses: list[Tensor]) -> None:
        if not self.is_looking or self.passes_read >= PASSES_A_STEP:
            return
        calls = [
            call
            for forward in backward.forwards.passes
            for _, call in forward.calls
            if call is not None and call.notes.get(self)
        ]
        if not (calls and losses):
            return
        self.passes_read += 1
        layers = {n: call.part for call in reversed(calls) for n in call.notes[self]}
        with Graph(losses, layers) as graph:
            self.read_graph(graph, model=calls[0].part.lineage()[0].module)
        if any(lacks_line(each) for each in self.found if each not in self.reported):
            backward.notes[WANTS_TRACE] = True

    def read_graph(self, graph: Graph, model: nn.Module) -> None:
        self.found += [outline(graph, model), feeds(graph)]
        if self.facts.recorded_by == "Recorder":  # it needs only the shape of the graph
            return
        self.found += [*misfed_losses(graph), *broadcasts(graph)]
        self.found += stale_copies(graph, self.loop.names_by_id)
        for node in graph.nodes:
            if node.operation in ("Tanh", "Sigmoid"):
                self.measure_saturation(node)
            elif node.operation == "Relu" and node.layer is None:
                self.measure_saturation(node)  # DeadUnits sees only a module's output
            self.measure_targets(node)

    def measure_targets(self, node: Node) -> None:
        targets = binary_targets(node)
        if targets is not None and is_readable(targets):
            ends = extent_of(targets, self.gauge)
            self.target_ranges.append((node.argument().names(), node.line(), ends))

    def measure_saturation(self, node: Node) -> None:
        """Only straight after a layer: within a formula such as GELU's, it is meant."""
        layer = node.argument().layer
        result = node.saved("result")
        if layer is None or result is None or not is_readable(result):
            return
        if node.operation == "Relu":
            is_flat = result == 0
        elif node.operation == "Tanh":
            is_flat = result.abs() > TANH_EDGE
        else:
            is_flat = (result - 0.5).abs() > SIGMOID_EDGE
        share = self.gauge.numbers(is_flat.float().mean())
        self.saturated[layer.name, node.operation.lower()] += share

    def events(self, observed: Observed) -> Iterable[Event]:
        """A fault that first shows in a later step is read again, from a trace."""
        found = super().events(observed)
        self.is_looking |= any(WANTS_TRACE in each.notes for each in observed.backwards)
        return found

    def report(self, observed: Observed) -> Iterator[Event]:
        for event in self.found:
            if event not in self.reported:
                self.reported += [event, without_lines(event)]
                yield event
        for (name, function), shares in self.saturated.items():
            share = sum(each.value for each in shares) / len(shares)
            yield Saturation(names=[name], function=function, share=share)
        for names, line, ends in self.target_ranges:
            least, greatest = (end.value for end in ends)
            if math.isfinite(greatest - least) and (least < 0 or greatest > 1):
                yield TargetRange(
                    names=names, least=least, greatest=greatest, line=line
                )
        self.found = []
        self.target_ranges = []
        self.saturated.clear()
        self.passes_read = 0


def lacks_line(event: Event) -> bool:
    return isinstance(event, LossInput | Broadcast) and event.line is None


def without_lines(event: Event) -> Event:
    """The event as a step that is not traced would show it."""
    if isinstance(event, LossInput):
        return dataclasses.replace(event, line=None, loss_line=None)
    if isinstance(event, Broadcast):
        return dataclasses.replace(event, line=None)
    return event
