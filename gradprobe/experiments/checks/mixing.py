"""Does one example's output depend on another example?"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data import Finding
from ...data.phrases import quoted
from ...inspection.formats import is_dense
from .harness.axes import batch_axis
from .harness.operations import stored_in
from .harness.probe import Probe, altered, confirmed, switch_off_dropout
from .harness.samples import Effect
from .harness.subject import Subject
from .harness.tracing import Operation
from .harness.wording import CannotTell, finding
from .harness.wrapping import Mode

QUESTION = "whether examples mix"
RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
SEQUENCE_LAYERS = (
    "multi_head_attention_forward",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
)


@dataclass
class Leak:
    origin: Operation | None


def run(subject: Subject) -> list[Finding]:
    quick = Probe(subject, functools.partial(without_batch_statistics, subject))
    axis = batch_axis(quick)
    leak = confirmed(quick, lambda probe: find_leak(probe, axis))
    if leak is None:
        return []

    seen = "Changing some examples changes the output for the others."
    origin = leak.origin
    names = origin.names if origin else []
    line = origin.line if origin else None
    if origin:
        seen += f" They first mix in {origin.place(subject.model)}"
        if origin.previous and not is_inside(origin.module, origin.previous):
            seen += f", after {quoted(origin.previous)}"
        seen += "."
    if purpose := likely_purpose(subject, quick, axis, origin):
        return [finding("mixing", "note", names, seen, purpose, line=line)]
    doubt = other_reading(quick, axis)
    return [finding("mixing", "problem", names, seen, advice(origin), doubt, line=line)]


def is_inside(module: str | None, other: str) -> bool:
    """Whether the module is a layer, whose name says enough."""
    return bool(module) and not other.startswith(f"{module}.")


@contextmanager
def without_batch_statistics(subject: Subject, training: bool = True) -> Iterator[None]:
    switch_off_dropout(subject.model)
    if not training:
        subject.model.eval()
    with FixedBatchNorm():
        yield


class FixedBatchNorm(Mode):
    """BatchNorm mixes on purpose, even in ``eval()`` if it keeps no statistics."""

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if function is not F.batch_norm:
            return function(*args, **kwargs)
        inputs, mean, variance = args
        if mean is None:
            mean = inputs.new_zeros(inputs.shape[1])
            variance = inputs.new_ones(inputs.shape[1])
        kwargs = kwargs | {"training": False}
        return function(inputs, mean, variance, **kwargs)


def find_leak(probe: Probe, axis: int) -> Leak | None:
    size = probe.inputs[0].shape[axis]
    if size < 2:
        raise CannotTell("the batch needs two examples or more")
    probe.require_repeatable()
    index = torch.arange(size, device="cpu")
    odd, late = index % 2 == 1, index >= size // 2
    groups = [odd, ~odd, late, ~late]
    runs = [probe.effects(functools.partial(alter, axis, each)) for each in groups]

    def spread_at(key: Hashable) -> "Spread | None":
        if not all(key in effects for effects in runs):
            return None
        return Spread(groups, [effects[key] for effects in runs])

    def is_faulty(key: Hashable) -> bool | None:
        spread = spread_at(key)
        return None if spread is None else spread.is_mixed_inside()

    verdicts = []
    for output in range(len(probe.shapes)):
        spread = spread_at(output)
        verdicts.append(None if spread is None else spread.is_mixed_output())
        if verdicts[-1]:
            return Leak(probe.origin(output, is_faulty))
    if False not in verdicts:
        raise CannotTell(
            "no output has a row for each example that follows its input. "
            "Use examples that differ"
        )
    return None


def alter(axis: int, group: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    main, *others = inputs
    size = len(group)

    def surely_has_batch_axis(tensor: Tensor) -> bool:
        # Not lengths or labels, nor a mask that is as long as the batch by chance.
        if tensor.ndim < 2 or not is_dense(tensor):
            return False
        is_unique = tensor.shape.count(size) == main.shape.count(size) == 1
        return is_unique and tensor.shape[axis : axis + 1] == (size,)

    return [altered(main, axis, group)] + [
        altered(each, axis, group) if surely_has_batch_axis(each) else each
        for each in others
    ]


class Spread:
    """Where one tensor changed, for each group of examples that was changed."""

    def __init__(self, groups: list[Tensor], effects: list[Effect]) -> None:
        self.groups = groups
        self.effects = effects
        self.shape = effects[0].shape
        self.size = len(groups[0])

    def is_mixed_output(self) -> bool | None:
        if not any(self.effects):
            return None
        own_axes = [axis for axis, size in enumerate(self.shape) if size == self.size]
        if any(map(self.keeps_apart, [0, *own_axes])) or self.scores_pairs():
            return False
        if own_axes:
            return True
        if len(self.shape) > 1 and self.shape[0] % self.size == 0:
            return self.is_blended() or None
        return None

    def is_mixed_inside(self) -> bool | None:
        if not any(self.effects) or any(map(self.keeps_apart, range(len(self.shape)))):
            return False
        if self.is_blended() or any(size % self.size == 0 for size in self.shape):
            return True
        return None

    def is_blended(self) -> bool:
        """Whether one entry depends on two examples, whatever the layout."""
        odd, even, late, early = self.effects
        return odd.overlaps(even) or late.overlaps(early)

    def keeps_apart(self, axis: int) -> bool:
        return any(
            all(
                group[owner(effect.along(axis))].all()
                for group, effect in zip(self.groups, self.effects)
            )
            for owner in self.owners(axis)
        )

    def scores_pairs(self) -> bool:
        """Whether entry (i, j) depends on examples i and j alone, as in CLIP."""
        return len(self.shape) == 2 and any(
            all(
                (group[row(effect.along(0))] | group[column(effect.along(1))]).all()
                for group, effect in zip(self.groups, self.effects)
            )
            for row in self.owners(0)
            for column in self.owners(1)
        )

    def owners(self, axis: int) -> list[Callable[[Tensor], Tensor]]:
        """Ways from an index to its example: an axis may be merged with another."""
        share, rest = divmod(self.shape[axis], self.size)
        if rest or not share:
            return []
        return [lambda index: index // share, lambda index: index % self.size]


def likely_purpose(
    subject: Subject, quick: Probe, axis: int, origin: Operation | None
) -> str:
    if any(links_rows(each, quick.inputs[0], axis) for each in quick.inputs[1:]):
        return (
            "Another input looks like the edges of a graph. If the rows are its "
            "nodes, they mix on purpose."
        )
    setting = functools.partial(without_batch_statistics, subject, training=False)
    if is_clean(Probe(subject, setting), axis):
        return (
            "This stops in eval(), as it should for mixup or a BatchNorm that is "
            "written by hand. If you meant neither, it is a fault."
        )
    if origin and origin.module and keeps_statistics(quick, axis, origin.module):
        return (
            "That layer keeps statistics of each batch, as a quantizer's "
            "observer does on purpose. If you did not mean that, it is a fault."
        )
    return ""


def keeps_statistics(quick: Probe, axis: int, name: str) -> bool:
    """Whether a step leaves values in the layer that depend on the batch."""
    layer = quick.subject.model.get_submodule(name)
    everyone = torch.ones(quick.inputs[0].shape[axis], dtype=torch.bool, device="cpu")
    quick.run(list)
    usual = [tensor.clone() for tensor in stored_in(layer)]
    quick.run(functools.partial(alter, axis, everyone))
    return not all(map(torch.equal, usual, stored_in(layer)))


def links_rows(tensor: Tensor, main: Tensor, axis: int) -> bool:
    size = main.shape[axis]
    if main.ndim != 2 or tensor.ndim != 2 or not main.is_floating_point():
        return False
    is_edge_list = len(tensor) == 2 and not tensor.is_floating_point()
    return is_edge_list or tensor.shape == (size, size)


def is_clean(quick: Probe, axis: int) -> bool:
    try:
        return confirmed(quick, lambda probe: find_leak(probe, axis)) is None
    except Exception:  # the leak that was found stands
        return False


def other_reading(quick: Probe, axis: int) -> str:
    """A right model with time first computes the same as a wrong one with batch first."""
    main = quick.inputs[0]
    if quick.subject.batch_dim is not None or main.ndim not in (2, 3):
        return ""
    if quick.shapes[0][:2] != main.shape[:2] or not is_clean(quick, 1 - axis):
        return ""
    return (
        f"This takes axis {axis} of the input, {tuple(main.shape)}, for the batch. If "
        f"your examples lie along axis {1 - axis}, nothing is wrong: pass "
        f"batch_dim={1 - axis}."
    )


def advice(origin: Operation | None) -> str:
    name = origin.name if origin else ""
    if name in RESHAPES:
        return (
            f"{name} keeps the order of the numbers, and does not swap axes. Use "
            "transpose or permute for that."
        )
    if name in SEQUENCE_LAYERS:
        return (
            "Check its batch_first: by default it takes the first axis for time. "
            "If that is right, check how its input and masks were reshaped."
        )
    return (
        "Check the dim of that operation, and any view or reshape that should be a "
        "transpose."
    )
