"""The root mean square of a layer's output."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...data import Key
from ...inspection.containers import tensors_in
from ...inspection.formats import is_inexact
from ..measuring.gauge import Reading
from ..measuring.norms import local
from ..passes import Call
from .base import Meter, Observed


class Tally(NamedTuple):
    norm: float
    elements: int


class Activation(Meter):
    column = "activation"

    def read_output(
        self, call: Call, args: tuple, output: Any
    ) -> list[tuple[Reading, int]]:
        return [
            (self.gauge.norm(tensor), local(tensor).numel())
            for tensor in tensors_in(output)
            if is_inexact(tensor)
        ]

    def tallies(self, observed: Observed) -> Iterator[tuple[Key, Tally]]:
        for key, calls in observed.calls.by_key.items():
            for call in calls:
                for norm, elements in call.notes.get(self) or []:
                    yield key, Tally(norm.value, elements)

    def combine(self, tallies: list[Tally]) -> float | None:
        """Every element of every micro-batch and rank counts alike."""
        elements = sum(tally.elements for tally in tallies)
        if not elements:
            return None
        norm = math.hypot(*(tally.norm for tally in tallies))
        return norm / math.sqrt(elements) if math.isfinite(norm) else math.inf
