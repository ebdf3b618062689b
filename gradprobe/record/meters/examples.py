"""The rows of the batch that stand out, at a step that jumps or is not finite."""

import dataclasses
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...data import Event
from ...data.evidence.examples import Examples, Sign
from ...inspection.containers import tensors_in
from .. import _torch
from ..forward.batches import BatchFinder
from ..forward.layers import Part
from ..measuring.extents import is_readable
from ..measuring.outliers import FEWEST_ROWS, outliers
from ..passes import BackwardPass, Call, ForwardPass
from .base import Meter, Observed

#: A step jumps if it is this many times the median of the recorded steps before it.
JUMP = 2.0
WINDOW = 16
#: A pass with more calls than this is a rollout, whose rows are no one batch's.
MOST_CALLS = 8
MOST_OUTPUTS = 4


@dataclass(eq=False)
class Batch:
    """One outer call's rows. Each array has a number for each, once readings are final."""

    size: int
    #: The largest magnitude in each row.
    inputs: list[np.ndarray] = field(default_factory=list)


@dataclass
class Reached:
    """The calls that one backward pass has reached, and the norms of their rows."""

    batches: list[Batch] = field(default_factory=list)
    gradients: list[np.ndarray] = field(default_factory=list)


class RowsOfBatch(Meter):
    def start(self) -> None:
        self.finder = BatchFinder(self.tree)
        self.recent: dict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=WINDOW)
        )

    def model_changed(self, added: list[str], removed: list[str]) -> None:
        self.finder = BatchFinder(self.tree)

    # Reading

    def read_output(self, call: Call, args: tuple, output: Any) -> None:
        self.finder.note_layer(call.part.module, args)

    def outer_call_ended(
        self, part: Part, forward: ForwardPass | None, args: tuple, output: Any
    ) -> Batch | None:
        if forward is None or not self.loop.is_own_thread:
            return None
        given = [each for each in tensors_in(args[:1]) if not each.is_nested]
        layout = self.finder.take_layout(given)
        if layout is None or len(forward.notes.get(self, [])) > MOST_CALLS:
            return None
        batch = Batch(layout.size)
        for tensor in given:
            is_data = is_readable(tensor) and tensor.grad_fn is None
            if is_data and (axis := layout.axis_of(tensor)) is not None:
                self.gauge.send(row_peaks(tensor, axis), batch.inputs.append)
        for tensor in tensors_in(output)[:MOST_OUTPUTS]:
            if tensor.grad_fn is None or not is_readable(tensor):
                continue
            if (axis := layout.axis_of(tensor)) is not None:
                position = _torch.output_number(tensor)
                hook = partial(self.guard, self.gradient_arrives, batch, position, axis)
                tensor.grad_fn.register_prehook(hook)
        return batch

    def gradient_arrives(
        self, batch: Batch, position: int, axis: int, gradients: tuple
    ) -> None:
        backward = self.loop.running
        gradient = gradients[position]
        if backward is None or not backward.recorded or not is_readable(gradient):
            return
        if _torch.fills_every_grad() or backward.selective:  # else it is autograd.grad
            reached = backward.notes.setdefault(self, Reached())
            reached.batches.append(batch)
            self.gauge.send(row_norms(gradient, axis), reached.gradients.append)

    # Judging

    def events(self, observed: Observed) -> Iterator[Event]:
        loss = sum(observed.losses())
        norm = math.hypot(*observed.gradient_norms())
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if is_finite and not any([self.jumps("loss", loss), self.jumps("norm", norm)]):
            return
        passes = [self.rows_of(backward) for backward in observed.backwards]
        known = [each for each in passes if each is not None]
        if not known or len(known) < len(passes):
            return
        sizes = [len(gradients) for _, gradients in known]
        inputs = np.concatenate([inputs for inputs, _ in known])
        gradients = np.concatenate([gradients for _, gradients in known])
        sign, rows = what_stands_out(inputs, gradients, is_finite)
        if sign is Sign.NONE:
            yield Examples(sign=sign, rows=[], batch_size=sizes[0])
        elif sign is not None:
            yield from by_micro_batch(sign, rows, sizes, gradients)

    def jumps(self, quantity: str, value: float) -> bool:
        """The first step may prove to be a spike, once others have followed."""
        recent = self.recent[quantity]
        is_high = not recent or value > JUMP * abs(statistics.median(recent))
        recent.append(value)
        return is_high

    def rows_of(self, backward: BackwardPass) -> tuple[np.ndarray, np.ndarray] | None:
        """For each row, the size of its input, and the norm of its gradient."""
        reached = backward.notes.get(self)
        if reached is None:
            return None
        called = [f.notes.get(self, []) for f in backward.forwards.passes]
        sizes = {batch.size for batch in reached.batches}
        is_rollout = any(len(each) > MOST_CALLS for each in called)
        if len(sizes) > 1 or is_rollout or len(set(reached.batches)) > MOST_CALLS:
            return None
        inputs = [each for batch in reached.batches for each in batch.inputs]
        peaks = np.max([np.zeros(sizes.pop()), *inputs], axis=0)
        norms = np.linalg.norm(np.array(reached.gradients, dtype=float), axis=0)
        return peaks, norms

    def join_events(self, ranks: list[list[Event]]) -> list[Event]:
        if len(ranks) == 1:
            return ranks[0]
        return [
            dataclasses.replace(event, rank=rank)
            for rank, events in enumerate(ranks)
            for event in events
            if isinstance(event, Examples)
        ]


def row_peaks(tensor: Tensor, axis: int) -> Tensor:
    others = [each for each in range(tensor.dim()) if each != axis]
    tensor = tensor.detach()
    if not others:
        return tensor.abs()
    # Taking abs() first would copy the whole batch.
    return torch.maximum(tensor.amax(others), -tensor.amin(others))


def row_norms(tensor: Tensor, axis: int) -> Tensor:
    others = [each for each in range(tensor.dim()) if each != axis]
    if not others:
        return tensor.detach().abs()
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return vector_norm(tensor.detach(), dim=others, dtype=dtype)


def what_stands_out(
    inputs: np.ndarray, gradients: np.ndarray, step_is_finite: bool
) -> tuple[Sign | None, np.ndarray]:
    """The sign is None where the rows cannot tell."""
    if not step_is_finite:
        has_bad_input = ~np.isfinite(inputs)
        has_bad_gradient = ~np.isfinite(gradients)
        if has_bad_gradient.any():  # a model may take NaN for a missing value
            has_bad_input &= has_bad_gradient
        if has_bad_input.any():
            return Sign.NON_FINITE_INPUT, np.flatnonzero(has_bad_input)
        rows = np.flatnonzero(has_bad_gradient)
        is_some = 0 < rows.size < gradients.size
        return Sign.NON_FINITE_GRADIENT if is_some else None, rows
    if not (np.isfinite(inputs).all() and np.isfinite(gradients).all()):
        return None, np.array([])
    # A cross-entropy's gradient is bounded, however large an input is.
    rows = outliers(gradients)
    if rows.size:
        return Sign.LARGE_GRADIENT, rows
    rows = outliers(inputs)
    if rows.size:
        return Sign.LARGE_INPUT, rows
    return Sign.NONE if gradients.size >= FEWEST_ROWS else None, rows


def by_micro_batch(
    sign: Sign, rows: np.ndarray, sizes: list[int], gradients: np.ndarray
) -> Iterator[Examples]:
    total = np.square(gradients).sum()
    start = 0
    for number, size in enumerate(sizes):
        own = rows[(start <= rows) & (rows < start + size)]
        if own.size:
            has_share = 0 < total < math.inf
            yield Examples(
                sign=sign,
                rows=(own - start).tolist(),
                batch_size=size,
                micro_batch=number if len(sizes) > 1 else None,
                share=float(np.square(gradients[own]).sum() / total)
                if has_share
                else None,
            )
        start += size
