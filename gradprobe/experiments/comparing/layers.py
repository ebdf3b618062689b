"""Sets the traces of the two sides against each other, site by site."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.linalg import norm

from .gaps import DRAWS, Draw, Gap
from .gradients import Gradients
from .pairing import Pairing
from .precision import Precision
from .side import Nudge
from .tracing import FEATURES, Record, Site, Trace

#: The gradients are known to differ by now, so fewer floors are enough to place it.
PARTS = 3


class Layers:
    """Traces both sides at each draw, with compiled code run eagerly."""

    def __init__(
        self, gradients: Gradients, pairing: Pairing, precision: Precision
    ) -> None:
        # Pooling averages rounding out, but not the rounding of a constant.
        self.least_floor = precision.nudge / 4
        self.traces: list[list[Trace]] = [[], []]
        #: For each side, how far each gradient moves when the step runs eagerly.
        self.eager_moves: list[dict[str, float]] = []
        for index, side in enumerate(gradients.sides):
            layers = {name: pair[index] for name, pair in pairing.layers.items()}
            self.traces[index] = [Trace(layers, side.generators) for _ in range(DRAWS)]
            for draw, trace in enumerate(self.traces[index][:-1]):
                side.run(Nudge(draw, precision.nudge), trace)
            self.eager_moves.append(gradients.rerun(index, self.traces[index][-1]))

        self.first = self.traces[0][0]
        self.second = self.traces[1][0]
        self.call_counts = [
            {
                site.layer: site.call + 1
                for site in sorted(trace.records, key=lambda s: s.call)
            }
            for trace in (self.first, self.second)
        ]
        #: Those that both sides have, in the first's forward order.
        self.sites = [site for site in self.first.records if self.is_shared(site)]
        #: True where they part, False where they agree. Others cannot be compared.
        self.forward = self.judge(self.values_part)
        self.backward = self.judge(self.gradients_part)

    def is_shared(self, site: Site) -> bool:
        # A layer that one side calls piece by piece has no call that matches.
        ours, theirs = self.call_counts
        if ours[site.layer] != theirs.get(site.layer):
            return False
        records = [trace.records.get(site) for side in self.traces for trace in side]
        widths = {record.width if record else None for record in records}
        return len(widths) == 1

    def judge(self, parts: Callable[[Site], bool | None]) -> dict[Site, bool]:
        verdicts = {site: parts(site) for site in self.sites}
        return {site: each for site, each in verdicts.items() if each is not None}

    def records(self, site: Site) -> tuple[Record, Record]:
        return self.first.records[site], self.second.records[site]

    def gap(self, site: Site, read: Callable[[Record], np.ndarray]) -> Gap:
        ours = [read(trace.records[site]) for trace in self.traces[0]]
        theirs = [read(trace.records[site]) for trace in self.traces[1]]
        gap = Gap(least_floor=self.least_floor)
        with np.errstate(all="ignore"):  # a mask may hold infinities
            for first, second in zip(ours, theirs):
                norms = norm(first), norm(second), norm(first - second)
                gap.draws.append(Draw(*map(float, norms)))
            for our_two, their_two in zip(pairwise(ours), pairwise(theirs)):
                moves = norm(np.subtract(*our_two)), norm(np.subtract(*their_two))
                gap.moves.append(float(max(moves)))
        return gap

    def values_part(self, site: Site) -> bool | None:
        first, second = self.records(site)
        gaps = []
        of_all_rows = self.gap(site, lambda record: record.values.mean)
        # The same shapes in more calls may be a table of positions, which agrees. But a
        # state that is carried from call to call does not, and that tells nothing.
        is_repeated = first.shapes == second.shapes and of_all_rows.floors <= PARTS
        if first.values.rows == second.values.rows or is_repeated:
            gaps.append(of_all_rows)
        if first.live_values.rows == second.live_values.rows > 0:
            gaps.append(self.gap(site, lambda record: record.live_values.mean))
        floors = [gap.floors for gap in gaps if gap.is_finite]
        return min(floors) > PARTS if floors else None

    def gradient_gap(self, site: Site) -> Gap:
        first, second = self.records(site)
        if first.gradients.rows == second.gradients.rows:
            return self.gap(site, lambda record: record.gradients.total)
        # Absolute values do not add up where micro-batches share a tensor.
        return self.gap(site, lambda record: record.gradients.total[:FEATURES])

    def gradients_part(self, site: Site) -> bool | None:
        """Only where each side got one gradient for each value that it computed."""
        for record in self.records(site):
            if record.gradients.rows != record.values.rows:
                return None
        gap = self.gradient_gap(site)
        if not (gap.is_finite and gap.is_above_noise):
            return None
        return gap.floors > PARTS

    def unseen_before(self, site: Site) -> list[str]:
        """The layers since the last agreeing output whose rows could not be matched."""
        unseen: list[str] = []
        for each in self.sites[: self.sites.index(site)]:
            if each.output is not None and self.first.records[each].requires_grad:
                unseen = [] if each in self.forward else [*unseen, each.layer]
        return unseen

    def is_cut(self, site: Site) -> bool:
        """Whether a gradient arrives on one side only."""
        first, second = self.records(site)
        return bool(first.gradients.rows) != bool(second.gradients.rows)

    def both_drew_before(self, site: Site | None) -> bool:
        """Whether each drew random numbers between the last agreeing output and here.

        None stands for the loss.
        """
        first, second = self.first, self.second
        # What is drawn ahead of the model, such as noise, may enter at any depth.
        if (
            first.drew_ahead
            and second.drew_ahead
            and first.entry_state != second.entry_state
        ):
            return True
        return self.drew_before(site, first) and self.drew_before(site, second)

    def drew_before(self, site: Site | None, trace: Trace) -> bool:
        drew = False
        for each, record in trace.records.items():
            drew |= record.follows_draw
            if each == site:
                return drew
            if each.output is not None and self.forward.get(each) is False:
                drew = False
        return drew or trace.loss_follows_draw
