"""What ``compare_runs`` needs besides the norms: weights, data, chance and optimizers."""

import dataclasses
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...data import Event, Key
from ...data.evidence.fingerprints import Batch, Fingerprint, OptimizerSettings
from ...inspection.containers import tensors_in
from ...inspection.formats import float32_setting, has_rows
from ..forward.layers import Part
from ..measuring.gauge import Reading
from ..measuring.norms import chunks, local
from ..passes import Call, ForwardPass, Update
from ..steps.loop import Cycle
from ..steps.wrappers import shard_count
from .base import Meter, Observed

#: Elements of the input at a time, which bounds the temporary memory.
HOST_CHUNK = 2**17
DEVICE_CHUNK = 2**20
TF32_EPS = 2.0**-10
#: Those that change an update. Others, such as ``fused``, only change its rounding.
SETTINGS = {
    "alpha",
    "amsgrad",
    "betas",
    "centered",
    "dampening",
    "decoupled_weight_decay",
    "eps",
    "maximize",
    "momentum",
    "nesterov",
    "weight_decay",
}


class Weight(NamedTuple):
    norm: float
    shards: int


class Input(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    #: The signed and the absolute sum of each chunk.
    sums: list[list[Reading]]


class OuterCall(NamedTuple):
    input: Input | None
    #: As it was before the call, if the call drew from it.
    random_state: int | None


class Memory(NamedTuple):
    """What one optimizer brought to one update."""

    rates: list[Reading]
    has_moments: bool
    updates_counted: Reading | None
    settings: list[tuple[str, float]]


class Fingerprints(Meter):
    column = "weight_norm"

    def start(self) -> None:
        self.random_state = 0
        self.dtypes: set[torch.dtype] = set()
        self.memories: list[Memory] = []
        self.step_memories: list[Memory] = []
        self.noted_settings: dict[str, list[float]] = {}

    @property
    def device(self) -> torch.device:
        parameters = self.loop.parameters.values()
        return next((each.device for each in parameters), torch.device("cpu"))

    # Forward passes

    def outer_call_begins(self, part: Part) -> None:
        if torch.is_grad_enabled():
            self.random_state = random_checksum(self.device)

    def read_output(self, call: Call, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor):
            self.dtypes.add(output.dtype)

    def outer_call_ended(
        self, part: Part, forward: ForwardPass | None, args: tuple, output: Any
    ) -> OuterCall | None:
        if forward is None:
            return None
        drew = random_checksum(self.device) != self.random_state
        is_first = self not in forward.notes
        return OuterCall(
            self.read_input(args) if is_first else None,
            self.random_state if drew else None,
        )

    def read_input(self, args: tuple) -> Input | None:
        tensors = [local(each.detach()) for each in tensors_in(args) if has_rows(each)]
        if not tensors:
            return None
        values = tensors[0]
        if len(tensors) > 1 and is_mask_of(values, tensors[1]):
            values = values * (tensors[1] != 0)  # so that padding adds nothing
        sums = []
        for chunk in chunks(values, HOST_CHUNK if values.is_cpu else DEVICE_CHUNK):
            sines = chunk.sin()
            sums.append(
                self.gauge.numbers(torch.stack([sines.sum(), sines.abs_().sum()]))
            )
        return Input(values.shape, values.dtype, sums)

    # Updates

    def update_begins(self, update: Update, optimizer: Optimizer) -> None:
        if not self.loop.is_near_recorded_step:
            return
        state: Any = next(filter(None, optimizer.state.values()), {})
        count = state.get("step") if isinstance(state, dict) else None
        counted = None
        if isinstance(count, Tensor):
            counted = self.gauge.number(count)
        elif isinstance(count, int):
            counted = Reading(count)
        settings = list(settings_of(optimizer))
        self.memories.append(Memory(update.rates, bool(state), counted, settings))

    def cycle_ended(self, cycle: Cycle) -> None:
        self.step_memories, self.memories = self.memories, []

    # The step

    def tallies(self, observed: Observed) -> Iterator[tuple[Key, Weight]]:
        for name, movement in observed.movements.items():
            norm = math.sqrt(movement.sampled_one_in) * movement.weight_norm.value
            shards = shard_count(self.loop.parameters.get(name))
            yield Key("parameter", name), Weight(norm, shards)

    def combine(self, tallies: list[Weight]) -> float:
        """Shards add up in squares, and copies count once."""
        copies = max(1.0, len(tallies) / tallies[0].shards)
        norm = math.hypot(*(tally.norm for tally in tallies)) / math.sqrt(copies)
        return norm if math.isfinite(norm) else math.inf

    def events(self, observed: Observed) -> Iterator[Event]:
        passes = observed.calls.passes
        calls = [call for each in passes for call in each.notes.get(self, []) if call]
        states = [call.random_state for call in calls if call.random_state is not None]
        memories = self.step_memories
        counts = [each.updates_counted for each in memories if each.updates_counted]
        yield Fingerprint(
            batch=total([as_batch(call.input) for call in calls if call.input]),
            forward_passes=len(passes),
            eps=self.coarsest_eps(),
            random_state=states[0] if states else None,
            shards=shard_count(next(iter(self.loop.parameters.values()), None)),
            rates=sorted({rate.value for each in memories for rate in each.rates}),
            has_moments=all(each.has_moments for each in memories)
            if memories
            else None,
            updates_counted=min((int(count.value) for count in counts), default=None),
        )
        settings = distinct_settings(memories)
        if memories and settings != self.noted_settings:
            self.noted_settings = settings
            yield OptimizerSettings(values=settings)

    def coarsest_eps(self) -> float:
        dtypes = [dtype for dtype in self.dtypes if dtype.is_floating_point]
        eps = max(torch.finfo(dtype).eps for dtype in dtypes or [torch.float32])
        if self.device.type == "cuda" and may_use_tf32(self.tree.root.module):
            return max(eps, TF32_EPS)
        return eps

    def join_events(self, ranks: list[list[Event]]) -> list[Event]:
        prints = [e for events in ranks for e in events if isinstance(e, Fingerprint)]
        states = [each.random_state for each in prints if each.random_state is not None]
        joined = dataclasses.replace(
            prints[0],
            batch=total([each.batch for each in prints if each.batch]),
            forward_passes=sum(each.forward_passes for each in prints),
            random_state=sum(states) if states else None,
        )
        return [joined, *ranks[0][1:]]


def is_mask_of(values: Tensor, other: Tensor) -> bool:
    """If it is no mask after all, the sums still depend on the batch alone."""
    is_alike = values.shape == other.shape and values.device == other.device
    return is_alike and not (values.is_floating_point() or other.is_floating_point())


def as_batch(given: Input) -> Batch:
    return Batch(
        rows=given.shape[0],
        elements=given.shape.numel(),
        signed_sum=sum(signed.value for signed, _ in given.sums),
        absolute_sum=sum(absolute.value for _, absolute in given.sums),
        dtype=str(given.dtype).removeprefix("torch."),
    )


def total(batches: list[Batch]) -> Batch | None:
    if len(batches) < 2:
        return next(iter(batches), None)
    return Batch(
        rows=sum(batch.rows for batch in batches),
        elements=sum(batch.elements for batch in batches),
        signed_sum=sum(batch.signed_sum for batch in batches),
        absolute_sum=sum(batch.absolute_sum for batch in batches),
        dtype=batches[0].dtype,
    )


def random_checksum(device: torch.device) -> int:
    """Of the generator that dropout on this device draws from."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "get_rng_state"):
        return zlib.crc32(backend.get_rng_state(device).numpy())
    return zlib.crc32(torch.get_rng_state().numpy().data)


def settings_of(optimizer: Optimizer) -> Iterator[tuple[str, float]]:
    for group in optimizer.param_groups:
        for name in SETTINGS.intersection(group) if group["params"] else ():
            value = group[name]
            if name == "decoupled_weight_decay" and not group.get("weight_decay"):
                continue
            if isinstance(value, int | float):
                yield name, float(value)
            elif isinstance(value, tuple | list):
                for index, each in enumerate(value):
                    if isinstance(each, int | float):
                        yield f"{name}[{index}]", float(each)


def distinct_settings(memories: list[Memory]) -> dict[str, list[float]]:
    values = defaultdict(set)
    for memory in memories:
        for name, value in memory.settings:
            values[name].add(value)
    return {name: sorted(values[name]) for name in sorted(values)}


def may_use_tf32(model: nn.Module) -> bool:
    """cuDNN does so by default."""
    in_cudnn = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase
    if any(isinstance(module, in_cudnn) for module in model.modules()):
        return True
    return float32_setting(torch.backends.cuda.matmul) == "tf32"
