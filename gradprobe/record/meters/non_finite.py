"""Where NaN or infinity first appears in a forward pass, layer by layer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...data import Event
from ...data.evidence.non_finite import BadOutput
from ...inspection.containers import tensors_in
from .. import _torch
from ..measuring.extents import Extent, extents_of
from ..measuring.gauge import on_host
from ..passes import Call, ForwardPass
from .activation import Activation
from .base import Meter, Observed

# A search reads all that the graph has saved, and a ruined run would ask at every step.
MOST_SEARCHES = 8
# An accelerator does not tell in time that an output is bad. There we check this many
# inputs of each pass that may be data, whatever comes of them.
DATA_CHECKS = 4


@dataclass
class Look:
    """One call, seen more closely. A list is empty if it was not looked at."""

    inputs: list[Extent] = field(default_factory=list)
    data: list[Extent] = field(default_factory=list)
    weights: list[Extent] = field(default_factory=list)
    outputs: list[Extent] = field(default_factory=list)
    dtype: str = ""
    #: The nodes with lower numbers were made before the call returned.
    ended_at: int = field(default_factory=_torch.next_node_number)


class NonFinite(Meter):
    needs = (Activation,)

    def start(self) -> None:
        self.searches = 0
        self.last_step_was_bad = False
        self.forward: ForwardPass | None = None
        self.is_settled = False  # this forward pass's first bad output has been seen
        self.data_checks = 0

    def read_output(self, call: Call, args: tuple, output: Any) -> Look | None:
        if call.forward is not self.forward:
            self.forward = call.forward
            self.is_settled = False
            self.data_checks = 0
        if self.is_settled:
            return None
        if not is_finite(call):  # so far, only the CPU's readings say so
            look = self.look_closely(call, args, output)
            self.is_settled = not is_mask(call, look)
            return look
        if not (args and isinstance(args[0], Tensor)) or on_host(args[0]):
            return None
        if self.last_step_was_bad and self.searches < MOST_SEARCHES:
            return self.look_closely(call, args, output)
        look = Look(dtype=dtype_of(output))
        if self.data_checks < DATA_CHECKS and not args[0].requires_grad:
            look.data = self.extents(args[:1])
            self.data_checks += len(look.data)
        return look

    def look_closely(self, call: Call, args: tuple, output: Any) -> Look:
        # Later arguments may be masks, which hold minus infinity on purpose.
        inputs = tensors_in(args[:1])
        return Look(
            inputs=self.extents(inputs),
            data=self.extents([each for each in inputs if not each.requires_grad]),
            weights=self.extents([p.detach() for p in call.part.module.parameters()]),
            outputs=self.extents(tensors_in(output)),
            dtype=dtype_of(output),
        )

    def extents(self, tensors: Iterable[Any]) -> list[Extent]:
        return extents_of(tensors, self.gauge)

    def events(self, observed: Observed) -> Iterator[Event]:
        backwards = observed.backwards
        readings = [loss for backward in backwards for loss in backward.losses]
        readings += [each.norm for backward in backwards for each in backward.arrivals]
        self.last_step_was_bad = not all(math.isfinite(r.value) for r in readings)
        self.forward = None
        self.searches += not all(map(math.isfinite, observed.losses()))
        if self.last_step_was_bad and (event := self.first_bad_output(observed)):
            yield event

    def first_bad_output(self, observed: Observed) -> Event | None:
        before: list[str] = []
        frozen_layer_ran = False
        for key, calls in observed.calls.by_key.items():
            for call in calls:
                look = call.notes.get(self) or Look()
                if not is_finite(call) and not is_mask(call, look):
                    return describe([key.name, *before], look, frozen_layer_ran)
            before = [key.name]
            if calls[0].part.parameters and calls[0] not in observed.calls.arrivals:
                frozen_layer_ran = True
        return None


def first_bad_call(passes: list[ForwardPass]) -> int | None:
    """The node number from which on the first bad output of a layer was about."""
    for call in (call for forward in passes for _, call in forward.calls if call):
        looks = [note for note in call.notes.values() if isinstance(note, Look)]
        look = looks[0] if looks else Look(ended_at=0)
        if not is_finite(call) and not is_mask(call, look):
            was_given_it = is_bad(look.data + look.weights)
            return 0 if was_given_it else look.ended_at
    return None


def output_norms(call: Call) -> list[float]:
    for meter, note in call.notes.items():
        if isinstance(meter, Activation):
            return [norm.value for norm, _ in note or []]
    return []


def is_finite(call: Call) -> bool:
    return all(map(math.isfinite, output_norms(call)))


def is_mask(call: Call, look: Look) -> bool:
    """Whether the output's only oddity is minus infinity that may well be meant."""
    if is_bad(look.data) and call.part.parameters:
        return False
    if look.dtype == "float16" and call.part.parameters:
        return False
    if not look.outputs:
        return not call.part.parameters and not any(map(math.isnan, output_norms(call)))
    return not any(extent.is_bad for extent in look.outputs)


def is_bad(extents: list[Extent]) -> bool | None:
    return not all(extent.is_finite for extent in extents) if extents else None


def describe(names: list[str], look: Look, frozen_layer_ran: bool) -> BadOutput:
    return BadOutput(
        names=names,
        input=is_bad(look.inputs or look.data),
        data=bool(is_bad(look.data)) and not frozen_layer_ran,
        weights=is_bad(look.weights),
        dtype=look.dtype,
    )


def dtype_of(output: Any) -> str:
    tensors = tensors_in(output)
    return str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
