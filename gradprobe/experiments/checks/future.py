"""Does the output at one position depend on a later position?"""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ...data import Finding
from ...inspection.formats import is_dense
from .harness.axes import batch_axis
from .harness.probe import Effects, Probe, altered, confirmed, switch_off_dropout
from .harness.samples import Effect
from .harness.subject import Subject
from .harness.tracing import Operation
from .harness.wording import CannotTell, finding

QUESTION = "whether a position sees a later one"
ADVICE = {
    "scaled_dot_product_attention": (
        "Pass is_causal=True, or check the mask: here True means 'look', and a mask "
        "of floats is added to the scores."
    ),
    "multi_head_attention_forward": (
        "Check the mask: here True means 'do not look', and a mask of floats is added "
        "to the scores."
    ),
    "softmax": (
        "Check its dim, and that later positions are set to minus infinity before it."
    ),
    "conv1d": "Pad the convolution on the left only.",
    "batch_norm": "BatchNorm takes its mean over later positions too. Use LayerNorm.",
    "lstm": "A bidirectional layer reads the sequence from its end too.",
    "gru": "A bidirectional layer reads the sequence from its end too.",
}


@dataclass
class Leak:
    position: int
    #: Positions from this one on were changed.
    cut: int
    origin: Operation | None

    @property
    def reach(self) -> int:
        return self.cut - self.position


def run(subject: Subject) -> list[Finding]:
    quick = Probe(subject, functools.partial(as_in_training, subject))
    axis = batch_axis(quick)
    leak = confirmed(quick, lambda probe: find_leak(probe, axis))
    if leak is None:
        return []
    seen = (
        f"The output at position {leak.position} changes when positions from "
        f"{leak.cut} on change, so the model can copy what it should predict."
    )
    if leak.reach == 1:
        seen += " It sees just one position ahead."
    origin = leak.origin
    if origin is None:
        return [finding("sees-future", "problem", [], seen)]
    seen += f" The leak begins in {origin.place(subject.model)}."
    advice = ADVICE.get(
        origin.name, "That operation must not reach along the time axis."
    )
    names = origin.names
    return [finding("sees-future", "problem", names, seen, advice, line=origin.line)]


@contextmanager
def as_in_training(subject: Subject) -> Iterator[None]:
    switch_off_dropout(subject.model)
    yield


def find_leak(probe: Probe, axis: int) -> Leak | None:
    """No leak if the output follows some input causally: an encoder's may be seen whole."""
    probe.require_repeatable()
    leaks = []
    for sequence in sequences(probe, axis):
        runs = {cut: probe.effects(sequence.change(cut)) for cut in sequence.cuts()}
        times = {cut: sequence.times(runs[cut].get(0)) for cut in runs}
        earliest = {cut: int(each.min()) for cut, each in times.items() if len(each)}
        if not earliest:
            continue
        cut = max(earliest, key=lambda cut: cut - earliest[cut])
        if earliest[cut] >= cut:
            return None
        is_faulty = functools.partial(sequence.leaks_inside, runs)
        leaks.append(Leak(earliest[cut], cut, probe.origin(0, is_faulty)))
    if not leaks:
        raise CannotTell(
            "no output has a position for each position of an input, and follows it"
        )
    # A wrong reading of time leaks all the way back. Else take the later input: a decoder's.
    return min(reversed(leaks), key=lambda leak: leak.position == 0)


@dataclass
class Sequence:
    """One reading of where time is: in an input, and in the main output."""

    input: int
    axis: int
    length: int
    batch_size: int
    #: None if the output has batch and time merged into its first axis.
    output_axis: int | None
    #: For each example, how many positions of padding it begins with.
    padding: Tensor

    def cuts(self) -> list[int]:
        """Several, since a leak inside a window stops at the window's edge."""
        length = self.length
        cuts = {1, length // 3, length // 2 + 1, length - 2, length - 1}
        return sorted(cut for cut in cuts if 0 < cut < length)

    def change(self, cut: int) -> functools.partial:
        return functools.partial(self.alter, cut)

    def alter(self, cut: int, inputs: list[Tensor]) -> list[Tensor]:
        is_late = torch.arange(self.length, device="cpu") >= cut
        changed = list(inputs)
        changed[self.input] = altered(inputs[self.input], self.axis, is_late)
        return changed

    def times(self, effect: Effect | None) -> Tensor:
        """Where the output changed. Padding has no past to look at, and may see anything."""
        if not effect:
            return torch.empty(0)
        if self.output_axis is None:
            times = self.merged_times(effect)
            examples = effect.along(0) // (effect.shape[0] // self.batch_size)
        else:
            times = effect.along(self.output_axis)
            examples = effect.along(0)
        if self.axis == 0 or self.output_axis == 0 or not self.padding.any():
            return times
        return times[times >= self.padding[examples]]

    def merged_times(self, effect: Effect) -> Tensor:
        if self.axis == 0:
            return effect.along(0) // self.batch_size
        return effect.along(0) % (effect.shape[0] // self.batch_size)

    def leaks_inside(self, runs: dict[int, Effects], key: Hashable) -> bool | None:
        if not all(key in effects for effects in runs.values()):
            return None
        verdicts = [self.is_early(effects[key], cut) for cut, effects in runs.items()]
        return True if True in verdicts else None if None in verdicts else False

    def is_early(self, effect: Effect, cut: int) -> bool | None:
        """Attention scores have two time axes, and an entry is late on either."""
        if not effect:
            return False
        lengths = (self.length, self.length - 1)
        times = [
            effect.along(axis)
            for axis, size in enumerate(effect.shape)
            if size in lengths
        ]
        if effect.shape[:1] == (self.batch_size * self.length,):
            times.append(self.merged_times(effect))
        if not times:
            return None
        return bool((torch.stack(times).amax(dim=0) < cut).any())


def sequences(probe: Probe, batch: int) -> list[Sequence]:
    found = []
    for number, tensor in enumerate(probe.inputs):
        if tensor.ndim not in (2, 3) or (number > 0 and is_mask(tensor)):
            continue
        batch_size = tensor.shape[batch]
        for axis, length in enumerate(tensor.shape):
            if axis == batch or length < 2:
                continue
            for output_axis in time_axes(probe.shapes[0], batch, batch_size, length)[
                :1
            ]:
                if probe.shapes[0][axis : axis + 1] == (length,):
                    output_axis = axis
                padding = left_padding(probe.inputs[1:], batch_size, length)
                found.append(
                    Sequence(number, axis, length, batch_size, output_axis, padding)
                )
    return found


def time_axes(
    shape: torch.Size, batch: int, batch_size: int, length: int
) -> list[int | None]:
    """The model may drop the last position, which has no target."""
    lengths = (length, length - 1)
    if len(shape) == 2 and shape[0] in [batch_size * each for each in lengths]:
        return [None]
    return [
        axis
        for each in lengths
        for axis, size in enumerate(shape)
        if size == each > 1 and (axis, size) != (batch, batch_size)
    ]


def left_padding(inputs: list[Tensor], batch_size: int, length: int) -> Tensor:
    for tensor in inputs:
        if (
            is_dense(tensor)
            and tensor.shape == (batch_size, length)
            and is_mask(tensor)
        ):
            mark = mark_of_tokens(tensor)
            if mark is not None:
                return (tensor == mark).int().argmax(dim=1).cpu()  # the first token
    return torch.zeros(batch_size, device="cpu")


def mark_of_tokens(mask: Tensor) -> float | None:
    """Among integers it is 1. Other masks go either way, but a full row tells."""
    if not mask.is_floating_point() and mask.dtype != torch.bool:
        return 1
    is_full = (mask == mask[:, :1]).all(dim=1)
    # A square mask may be of position against position, whose first or last row is full.
    if not is_full.any() or len(mask) == mask.shape[1]:
        return None
    return mask[is_full][0, 0].item()


def is_mask(tensor: Tensor) -> bool:
    if not is_dense(tensor):
        return True
    return bool(((tensor == 0) | (tensor == 1) | (tensor == -torch.inf)).all())


def sees_own_position(subject: Subject) -> bool:
    """False for a model that moves its input one position on by itself."""
    probe = Probe(subject, functools.partial(as_in_training, subject))
    for sequence in sequences(probe, batch_axis(probe))[:1]:
        cut = max(1, sequence.length // 2)
        times = sequence.times(probe.effects(sequence.change(cut)).get(0))
        if len(times):
            return bool(times.min() <= cut)
    return True
