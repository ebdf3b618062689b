"""Makes one step's numbers out of what each rank measured."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...data import Event, Key, Table
from ..measuring.gradient_norm import (
    Gradient,
    norms_among,
    output_over_ranks,
    parameter_over_ranks,
)
from ..meters import Meter
from .wrappers import shard_count


class MeterShare(NamedTuple):
    tallies: list[tuple[Key, Any]]
    events: list[Event]


@dataclass
class Share:
    """One rank's measurements of a step, as plain values."""

    rows: dict[Key, Gradient]
    loss: float | None = None
    #: The gradient norms that the optimizers were given, if they were read.
    at_update: dict[Key, Gradient] | None = None
    #: By the title of each meter that is on.
    meters: dict[str, MeterShare] = field(default_factory=dict)


def join_rows(
    ranks: list[dict[Key, Gradient]], parameters: dict[str, Tensor]
) -> dict[Key, Gradient]:
    """The rows of one process on the whole batch."""
    if len(ranks) == 1:
        return ranks[0]
    joined = {}
    for key in dict.fromkeys(key for rows in ranks for key in rows):
        gradients = [rows[key] for rows in ranks if key in rows]
        if key.kind == "output":
            joined[key] = output_over_ranks(gradients, len(ranks))
        else:
            shards = shard_count(parameters.get(key.name))
            joined[key] = parameter_over_ranks(gradients, shards)
    return joined


def first_unsynced(shares: list[Share], parameters: dict[str, Tensor]) -> str | None:
    """A parameter of which each rank has a copy, but not the same gradient."""
    if len(shares) == 1:
        return None
    for key in shares[0].rows:
        if key.kind == "parameter" and shard_count(parameters.get(key.name)) == 1:
            norms = norms_among([each.rows[key] for each in shares if key in each.rows])
            if norms and max(norms) > 1.001 * min(norms):
                return key.name
    return None


def total_norm(rows: dict[Key, Gradient]) -> float | None:
    norms = norms_among([row for key, row in rows.items() if key.kind == "parameter"])
    return math.hypot(*norms) if norms else None


def mean_loss(shares: list[Share]) -> float | None:
    losses = [share.loss for share in shares if share.loss is not None]
    return sum(losses) / len(losses) if len(losses) == len(shares) else None


def of_meter(meter: Meter, shares: list[Share]) -> list[MeterShare]:
    """Empty unless every rank has measured it: a part would pass for the whole."""
    title = meter.title()
    if not all(title in share.meters for share in shares):
        return []
    return [share.meters[title] for share in shares]


def join_events(shares: list[Share], meters: list[Meter]) -> list[Event]:
    events: list[Event] = []
    for meter in meters:
        ranks = [each.events for each in of_meter(meter, shares)]
        if any(ranks):
            events += meter.guard(meter.join_events, ranks) or []
    return events


def make_table(
    rows: dict[Key, Gradient], shares: list[Share], meters: list[Meter]
) -> Table:
    columns = {}
    for meter in meters:
        if meter.column:
            values = meter.guard(
                make_column, meter, list(rows), of_meter(meter, shares)
            )
            columns[meter.column] = values or [None] * len(rows)
    return Table.of(list(rows), list(rows.values()), columns)


def make_column(
    meter: Meter, keys: list[Key], ranks: list[MeterShare]
) -> list[float | None]:
    tallies = defaultdict(list)
    for rank in ranks:
        for key, tally in rank.tallies:
            tallies[key].append(tally)
    return [meter.combine(tallies[key]) if key in tallies else None for key in keys]
