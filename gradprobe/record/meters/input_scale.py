"""The size of the data, where it enters the first layer with weights."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...data import Event
from ...data.evidence.layers import InputSize
from ..measuring.extents import is_readable
from ..measuring.gauge import Reading
from ..passes import Call, ForwardPass
from .base import Observed
from .occasional import Occasional


class Size(NamedTuple):
    norm: Reading
    peak: Reading
    elements: int


class InputScale(Occasional):
    last_look = 2

    def start(self) -> None:
        super().start()
        #: Once a frozen layer has run, a tensor with no graph need not be data.
        self.pass_with_frozen_layer: ForwardPass | None = None

    def read_output(self, call: Call, args: tuple, output: Any) -> Size | None:
        if not self.is_looking or call.forward is self.pass_with_frozen_layer:
            return None
        module = call.part.module
        parameters = list(module.parameters())
        if parameters and not any(each.requires_grad for each in parameters):
            self.pass_with_frozen_layer = call.forward
        if not (args and is_readable(args[0])) or args[0].requires_grad:
            return None
        if not any(each.dim() > 1 for each in parameters):
            return None
        (peak,) = self.gauge.numbers(args[0].abs().amax())
        return Size(self.gauge.norm(args[0]), peak, args[0].numel())

    def report(self, observed: Observed) -> Iterator[Event]:
        if not self.is_looking:
            return
        self.pass_with_frozen_layer = None
        for key, calls in observed.calls.by_key.items():
            size = calls[0].notes.get(self)
            if size and key.call == 0 and math.isfinite(size.norm.value):
                typical = size.norm.value / math.sqrt(size.elements)
                yield InputSize(names=[key.name], rms=typical, peak=size.peak.value)
