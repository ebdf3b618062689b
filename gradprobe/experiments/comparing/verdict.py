"""Runs the experiments that a verdict needs, and words it."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from ...data.comparison import Comparison, Stage
from ...data.phrases import (
    factor_in_words,
    listed,
    portion,
    question_about,
    quoted,
    times,
)
from ..state import State, preserved
from .gaps import AGREE, DIFFER, Gap
from .gradients import Gradients
from .layers import Layers
from .pairing import Pairing
from .places import Place, Search, place_in_weights
from .precision import Precision, coarsest_precision
from .side import Side, StepFunction

#: Gradients further apart than this share are not said to agree, whatever the floor.
LARGEST_AGREEING = 0.05
#: Threads that add in another order move a gradient by less than this share.
LEAST_UNREPEATABLE = 1e-3
LABELS = "first", "second"


def compare(
    first: tuple[nn.Module, StepFunction], second: tuple[nn.Module, StepFunction]
) -> Comparison:
    """Say whether two ways to compute one gradient differ by more than rounding.

    Each side is ``(model, step)``, where ``step(model)`` runs the forward and backward
    passes on a fixed batch, and makes no update. The two models may be one object.
    Weights, buffers, ``.grad`` and the random state are left as they were.
    """
    for label, side in zip(LABELS, (first, second)):
        check_side(label, side)
    with preserved(first[0], second[0]) as state:
        pairing = Pairing(first[0], second[0])
        if (broken := broken_tie(pairing)) is not None:
            return broken
        return Trial(pairing, first[1], second[1], state).verdict()


def check_side(label: str, side: Any) -> None:
    is_pair = isinstance(side, tuple | list) and len(side) == 2
    is_model = is_pair and isinstance(side[0], nn.Module)
    if not is_model or not callable(side[1]) or isinstance(side[1], nn.Module):
        kinds = [type(each).__name__ for each in (side if is_pair else [side])]
        raise TypeError(
            f"The {label} side must be a pair (model, step) of an nn.Module and a "
            f"function, not {' and '.join(kinds)}."
        )
    parameters = list(side[0].parameters())
    if not parameters:
        raise ValueError(
            f"The {label} model has no parameters. To compare the gradient of an input, "
            "make the input an nn.Parameter of a small module."
        )
    if any(hasattr(each, "to_local") or each.is_meta for each in parameters):
        raise ValueError(
            f"The {label} model's weights are sharded, or on the meta device. To compare "
            "sharded runs, watch both and use compare_runs."
        )


def broken_tie(pairing: Pairing) -> Comparison | None:
    for index, label in enumerate(LABELS):
        if names := pairing.tied_only_in(index):
            message = (
                f"Only the {label} model ties {listed(names)}, so only there do their "
                "gradients add up.\nTie them in both. Loading with assign=True, or moving "
                "a model from the meta device, undoes a tie."
            )
            return Comparison(False, message, "weights", names)
    return None


class Trial:
    """Costs at most 11 steps a side, and 1 if the gradients are identical."""

    def __init__(
        self, pairing: Pairing, first: StepFunction, second: StepFunction, state: State
    ) -> None:
        def side(index: int, step: StepFunction) -> Side:
            parameters = [pair.tensors[index] for pair in pairing.parameters]
            return Side(LABELS[index], pairing.models[index], step, parameters, state)

        self.pairing = pairing
        self.state = state
        self.sides = side(0, first), side(1, second)
        self.gradients = Gradients(self.sides, [p.name for p in pairing.parameters])

    def verdict(self) -> Comparison:
        if (plain := self.without_floor()) is not None:
            return plain
        precision = max(map(coarsest_precision, self.sides))
        self.gradients.measure_floors(precision)
        whole = self.gradients.whole
        if not whole.is_finite:
            message = (
                "A gradient overflows when the weights move by a rounding error.\n"
                "Compare in float32, or at a lower loss scale."
            )
            return Comparison(None, message)
        return replace(
            self.against_floor(whole, precision),
            difference=whole.share(whole.difference),
            floor=whole.share(whole.floor),
        )

    def without_floor(self) -> Comparison | None:
        """What one run of each side settles."""
        whole = self.gradients.whole
        if not whole.is_finite:
            return self.not_finite()
        if not whole.size:
            return Comparison(None, "Both gradients are zero, so nothing was compared.")
        if not whole.difference:
            return Comparison(True, "The gradients are identical.", difference=0.0)
        return None

    def not_finite(self) -> Comparison:
        draws = {name: gap.draws[0] for name, gap in self.gradients.gaps.items()}
        names = [
            [name for name in reversed(draws) if not math.isfinite(draws[name][index])]
            for index in (0, 1)
        ]
        advice = "gradprobe.watch finds where it begins."
        if all(names):
            return Comparison(None, f"Both gradients hold NaN or infinity.\n{advice}")
        index = 0 if names[0] else 1
        loss = self.gradients.losses[0][index]
        is_loss_finite = loss is not None and math.isfinite(loss)
        message = (
            f"Only the {LABELS[index]} gradient holds NaN or infinity, in "
            f"{listed(names[index])}.\n{advice}"
        )
        stage: Stage | None = "backward" if is_loss_finite else None
        return Comparison(False, message, stage, names[index])

    def against_floor(self, whole: Gap, precision: Precision) -> Comparison:
        gaps = self.gradients.gaps
        judged = {name: gap for name, gap in gaps.items() if gap.is_above_noise}
        floors = max(gap.floors for gap in [whole, *judged.values()])
        is_close = whole.share(whole.difference) <= LARGEST_AGREEING
        seen = describe(whole, judged, precision)
        if floors < DIFFER and (unrepeatable := self.unrepeatable(whole, precision)):
            return Comparison(None, unrepeatable)
        if floors <= AGREE and is_close:
            return Comparison(True, "\n".join([seen, *self.remarks(whole)]))

        self.state.restore()
        if place := place_in_weights(self.pairing):
            return differ(seen, place)
        if floors < DIFFER:
            return Comparison(None, f"{seen}\n{too_coarse(precision)}")
        parted = [name for name, gap in judged.items() if gap.floors >= DIFFER]
        place = self.search(parted, precision)
        if place.may_be_chance:
            return Comparison(None, by_chance(whole, place))
        if whole.floors >= DIFFER and (factor := whole.factor):
            question = question_about(factor, self.gradients.losses[0])
            place.advice = (
                f"The second is {factor_in_words(factor)} the first: {question}"
            )
            return replace(differ(seen, place), factor=factor)
        return differ(seen, place)

    def unrepeatable(self, whole: Gap, precision: Precision) -> str | None:
        """A step that changes by itself makes a floor that is not rounding's."""
        least = max(LEAST_UNREPEATABLE, 10 * precision.nudge) * whole.size
        if whole.floor < least:
            return None
        for index, label in enumerate(LABELS):
            move = math.hypot(*self.gradients.rerun(index).values())
            if move >= max(least, whole.floor / 2):
                return (
                    f"The {label} step is not repeatable: run twice from the same weights "
                    f"and random state, its gradient moves by {portion(whole.share(move))}."
                    "\nMake the batch once, outside the step, and seed any torch.Generator "
                    "inside it."
                )
        return None

    def search(self, parted: list[str], precision: Precision) -> Place:
        try:
            layers = Layers(self.gradients, self.pairing, precision)
        except RuntimeError as error:  # as under vmap. The verdict stands without it.
            cause = str(error).partition("\n")[0]
            return Place(
                None,
                parted,
                f"The layers could not be traced: {cause}",
                may_be_chance=all(map(self.depends_on_chance, (0, 1))),
            )
        self.state.restore()
        loss = self.gradients.loss_gap(precision)
        return Search(self.pairing, self.gradients, layers, parted, loss).first_place()

    def depends_on_chance(self, index: int) -> bool:
        moves = self.gradients.rerun(index, other_random_numbers=True)
        return math.hypot(*moves.values()) > DIFFER * self.gradients.whole.floor

    def remarks(self, whole: Gap) -> list[str]:
        remarks = []
        as_given = whole.draws[0].difference
        if as_given >= DIFFER * whole.floor:
            remarks.append(
                f"At exactly these weights they differ by {portion(whole.share(as_given))}, "
                "which ends when the weights move by a rounding error. Some value sits on "
                "a kink, such as a ReLU's zero or a tie for a maximum, or else the first "
                "run of a step fills a cache."
            )
        for index, label in enumerate(LABELS):
            if names := self.gradients.missing_from(index):
                remarks.append(
                    f"The {label} leaves .grad as None for {listed(names)}, which counts "
                    "as zero here. An optimizer skips None, but not zero."
                )
        return remarks


def describe(whole: Gap, judged: dict[str, Gap], precision: Precision) -> str:
    apart = f"The gradients are {portion(whole.share(whole.difference))} apart"
    rounding = f"rounding in {precision.name}"
    if whole.floors >= DIFFER:
        return f"{apart}, which is {times(whole.floors)} what {rounding} explains."
    seen = f"{apart}, and {rounding} moves them by {portion(whole.share(whole.floor))}."
    worst = max(judged, key=lambda name: judged[name].floors, default=None)
    if worst is None or judged[worst].floors <= AGREE:
        return seen
    gap = judged[worst]
    return (
        f"{seen} Those of {quoted(worst)} are {portion(gap.share(gap.difference))} apart, "
        f"which is {times(gap.floors)} what rounding explains there."
    )


def differ(seen: str, place: Place) -> Comparison:
    message = "\n".join(filter(None, [seen, place.seen, place.advice]))
    return Comparison(False, message, place.stage, place.names)


def too_coarse(precision: Precision) -> str:
    finer = "float32" if precision.is_low else "float64"
    if precision.name == "float64":
        return "That is too near to rounding to call. Try another batch."
    return (
        "The precision is too low to see whether that is rounding or a fault. "
        f"Compare the same two in {finer}."
    )


def by_chance(whole: Gap, place: Place) -> str:
    where = f" at {quoted(place.names[0])}" if place.stage == "forward" else ""
    return (
        f"The gradients are {portion(whole.share(whole.difference))} apart, but both steps "
        f"draw random numbers just where they part{where}, and may not draw the same.\n"
        "If dropout is on, set it to 0 or call eval(). Draw any other noise once, outside "
        "the steps."
    )
