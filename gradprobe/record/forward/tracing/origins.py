"""Follows a loss that is not finite back to the operation of a trace that made it so.

A NaN that is masked away later is harmless, so the first one in time will not do.
"""

from enum import IntEnum
from typing import NamedTuple

from ....data.evidence.non_finite import Origin
from ....inspection.functions import UNWRITTEN
from .operations import Operation
from .trace import Trace


class Kind(IntEnum):
    """Where bad values of several kinds meet, the first of these answers for the result."""

    WEIGHTS = 0
    MADE = 1
    UNWRITTEN = 2
    MASK = 3


class Source(NamedTuple):
    kind: Kind
    position: int
    operation: Operation
    arguments_finite: bool


def traced_origin(trace: Trace) -> Origin | None:
    sources: dict[Operation, Source] = {}
    for position, operation in enumerate(trace.operations):
        if not all(extent.is_finite for extent in operation.results):
            earlier = [sources[each] for each in operation.inputs if each in sources]
            sources[operation] = source_of(operation, position, earlier)
    source = first([sources[each] for each in trace.last if each in sources])
    if source is None or source.kind is Kind.WEIGHTS:
        return None
    word, line = source.operation.place
    if not word:  # it was not seen
        return None
    return Origin(
        operation=word,
        line=line,
        in_backward=False,
        arguments_finite=source.arguments_finite,
    )


def source_of(operation: Operation, position: int, earlier: list[Source]) -> Source:
    word = operation.place.operation
    has_nan = any(extent.has_nan for extent in operation.results)
    candidates = list(earlier)
    if not all(extent.is_finite for extent in operation.weights):
        candidates.append(Source(Kind.WEIGHTS, position, operation, False))
    for extent in operation.outside:
        if not extent.is_finite:
            kind = Kind.MADE if extent.is_bad else Kind.MASK
            candidates.append(Source(kind, position, operation, False))
    source = first(candidates)
    if source is None:
        if word in UNWRITTEN:
            return Source(Kind.UNWRITTEN, position, operation, True)
        is_mask = operation.fills_with_infinity and not has_nan
        return Source(Kind.MASK if is_mask else Kind.MADE, position, operation, True)
    if source.kind is Kind.MASK and has_nan:
        takes_masks = "softmax" in word.lower() or "attention" in word.lower()
        is_own_doing = source.arguments_finite or takes_masks
        return Source(Kind.MADE, position, operation, is_own_doing)
    return source


def first(sources: list[Source]) -> Source | None:
    return min(sources, key=lambda each: (each.kind, each.position), default=None)
