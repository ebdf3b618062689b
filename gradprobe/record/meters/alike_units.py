"""Layers whose units all have the same weights, and so compute the same thing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...data import Event
from ...data.evidence.layers import Alike
from ..measuring.gauge import Reading
from ..passes import Call
from .base import Observed
from .occasional import Occasional

UNITS_ARE_ROWS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
# A corner of the weight is enough.
UNITS = 32
INPUTS = 64
# Units that began alike drift apart by rounding, but by less than this share.
SAME = 1e-3


class AlikeUnits(Occasional):
    last_look = 16

    def read_output(self, call: Call, args: tuple, output: Any) -> list[Reading] | None:
        if not self.is_looking or not isinstance(call.part.module, UNITS_ARE_ROWS):
            return None
        # Reading .weight would run a parametrization again, and may change its state.
        weight = dict(call.part.module.named_parameters(recurse=False)).get("weight")
        if type(weight) is not nn.Parameter or not weight.requires_grad:
            return None
        if weight.dim() < 2 or len(weight) < 2 or not weight.numel():
            return None
        if weight.layout is not torch.strided:
            return None
        corner = weight.detach()[:UNITS, :INPUTS]
        spread = (corner - corner[0]).abs().amax()
        return self.gauge.numbers(torch.stack([spread, corner.abs().amax()]))

    def report(self, observed: Observed) -> Iterator[Event]:
        if not self.is_looking:
            return
        alike = {}
        for key, calls in observed.calls.by_key.items():
            if readings := calls[0].notes.get(self):
                spread, peak = readings
                alike[key.name] = spread.value < SAME * peak.value
        if alike:  # an empty list says that units which began alike have parted
            yield Alike(names=[name for name in alike if alike[name]])
