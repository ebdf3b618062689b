"""What follows backward: the rate, the optimizer's state and settings, and the update."""

import math
from collections.abc import Iterator

import numpy as np

from ...data.phrases import (
    contrasted,
    listed,
    portion,
)
from .drift import JUMP, Drift
from .parting import LEAST_LATE_JUMP, Parting, Stages
from .runs import largest, rates_of, typical

NO_MOMENTS = "The {label}'s optimizer holds no moments from earlier updates."


class Updates(Stages):
    def __init__(self, drift: Drift) -> None:
        super().__init__(drift)
        explained = np.fmax(drift.level, drift.gradient)
        self.update_limit = np.maximum(JUMP * explained, LEAST_LATE_JUMP)
        first, second = (
            np.array([step.clip_limit for step in steps], dtype=float)
            for steps in drift.steps
        )
        is_same_limit = np.isclose(first, second, rtol=1e-6, atol=0)
        #: Only once they have been equal: one run may clip by hand, or before unscaling.
        self.limits_have_parted = (
            np.logical_or.accumulate(is_same_limit) & ~is_same_limit
        )

    def in_optimizer(self, index: int) -> Iterator[Parting]:
        """These are recorded facts, which no drift can hide."""
        first, second = map(rates_of, self.steps(index))
        if None in (self.drift.prints[0][index], self.drift.prints[1][index]):
            first, second = first[-1:], second[-1:]
        if first and second and not are_close(first, second):
            advice = "Compare the schedules, and when each is stepped."
            if self.is_resumed:
                advice = "Save the scheduler's state_dict, and load it after making it."
            seen = f"The learning rate is {in_words(first)} against {in_words(second)}."
            yield Parting("rate", seen, advice, lost="the schedule")
        if clipping := self.other_clipping(index):
            yield clipping
        if index == 0 and (memory := self.memory_lost_between_records()):
            yield lost_moments(memory)
        shares = self.drift.updates[index]
        if not largest(shares) > 0:
            return
        if typical(shares) > LEAST_LATE_JUMP and (memory := self.other_memory(index)):
            yield lost_moments(memory)
        ours, theirs = (settings[index] for settings in self.drift.both("settings"))
        for name in sorted(ours.keys() & theirs.keys()):
            if not are_close(ours[name], theirs[name]):
                values = f"{in_words(ours[name])} against {in_words(theirs[name])}"
                seen = f"The optimizer's {name} is {values}."
                yield Parting("update", seen, "Give both optimizers the same settings.")

    def other_clipping(self, index: int) -> Parting | None:
        steps = self.steps(index)
        if not (self.limits_have_parted[index] and any(step.clipped for step in steps)):
            return None
        first, second = (
            "none" if step.clip_limit is None else f"{step.clip_limit:.7g}"
            for step in steps
        )
        seen = f"The limit for the gradient's norm is {first} against {second}."
        return Parting("update", seen, "Give both runs the same clipping.")

    def memory_lost_between_records(self) -> str | None:
        """``every=`` may pass over the step at which the other run resumes."""
        drift = self.drift
        whole, resumed = (0, 1) if drift.offset > 0 else (1, 0)
        start = drift.prints[resumed][0]
        if not self.is_resumed or drift.prints[whole][0] is not None or start is None:
            return None
        keeps_moments = any(each.has_moments for each in drift.runs[whole].fingerprints)
        # If the next step is alike, the whole run has made a new optimizer there too.
        parts_next = (drift.gradient[1:2] > JUMP * drift.rounding).any()
        if keeps_moments and start.has_moments is False and parts_next:
            return NO_MOMENTS.format(label=["first", "second"][resumed])
        return None

    def other_memory(self, index: int) -> str | None:
        first, second = self.drift.prints[0][index], self.drift.prints[1][index]
        if first is None or second is None:
            return None
        if {first.has_moments, second.has_moments} == {True, False}:
            return NO_MOMENTS.format(label="second" if first.has_moments else "first")
        counts = first.updates_counted, second.updates_counted
        if None not in counts and counts[0] != counts[1]:
            return "The optimizers have counted {} and {} earlier updates.".format(
                *counts
            )
        return None

    def in_update(self, index: int) -> Parting | None:
        drift = self.drift
        first, second = self.steps(index)
        shares = drift.updates[index]
        limit = self.update_limit[index]
        ours = first.norm_at_update or 0.0
        theirs = second.norm_at_update or 0.0
        is_known = 0 < ours < math.inf and 0 < theirs < math.inf
        both_update_all = not (shares == 1).any()
        is_close = math.isclose(ours, theirs, rel_tol=min(limit, 1.0))
        if is_known and both_update_all and not is_close:
            return Parting(
                "update",
                "The gradients agree after backward, but the optimizers are given "
                "norms of {} and {}.".format(*contrasted(ours, theirs)),
                "Compare the clipping, and whatever else changes .grad in between.",
            )
        # Adam turns a kink into a full step for a few elements, in a few parameters.
        if drift.gradient[index] != 0 and not typical(shares) > limit:
            limit = max(limit, 1 - 1 / JUMP)
        names = self.parameters_above(shares, limit)
        if not names:
            return None
        kinds = [
            " and ".join(step.updated_by or ["nothing"]) for step in (first, second)
        ]
        advice = "Compare the optimizers' state, and which parameters each holds."
        if kinds[0] != kinds[1]:
            advice = (
                f"The first is updated by {kinds[0]}, and the second by {kinds[1]}."
            )
        seen = (
            "The gradients agree, but the sizes of the updates are up to "
            f"{portion(float(largest(shares)))} apart, in {listed(names)}."
        )
        return Parting("update", seen, advice, names)


def lost_moments(seen: str) -> Parting:
    advice = "Save the optimizer's state_dict, and load it after the weights."
    return Parting("update", seen, advice, lost="the optimizer's moments")


def are_close(first: list[float], second: list[float]) -> bool:
    """A rate may be kept in float32 on one side."""
    if len(first) != len(second):
        return False
    return all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-15) for a, b in zip(first, second)
    )


def in_words(values: list[float]) -> str:
    return ", ".join(f"{value:.7g}" for value in values)
