"""Tells a jump in the gradients from drift, and places it: forward, loss or backward."""

import math

import numpy as np

from ...data import Key
from ...data.phrases import (
    contrasted,
    factor_in_words,
    listed,
    question_about,
    quoted,
)
from .drift import JUMP, Drift, recent
from .parting import LEAST_LATE_JUMP, Parting, Stages, names_above
from .runs import largest

# A ReLU that rounding flips moves the gradients at once, and the loss not at all. Such a
# jump passes again. Above the first share it may be a fault if it lasts, and above the
# second it is one anyway.
LASTING_KINK = 0.02
SINGLE_KINK = 0.3


class Passes(Stages):
    def __init__(self, drift: Drift) -> None:
        super().__init__(drift)
        # A loss rounds less than the norm of one small gradient does.
        self.own_loss_limit = JUMP * np.maximum(recent(drift.loss), drift.rounding / 4)
        #: To vouch for a jump, the loss must also exceed what the gradients' drift allows.
        self.loss_limit = np.maximum(self.own_loss_limit, JUMP * drift.level / 4)
        self.is_identical_so_far = np.logical_and.accumulate(drift.gradient == 0)

    def partings(self, index: int) -> list[Parting]:
        return [self.in_computation(index)] if self.gradients_jump(index) else []

    def gradients_jump(self, index: int) -> bool:
        drift = self.drift
        share = drift.gradient[index]
        level = drift.level[index]
        if self.is_forward_identical(index):  # so no kink was crossed
            return share > JUMP * level
        has_drifted = index > 0 and largest(drift.all_weights[index]) != 0
        if not share > max(5 * level, LEAST_LATE_JUMP if has_drifted else 0):
            return False
        if drift.loss[index] > self.loss_limit[index]:
            return True
        if not has_drifted and self.first_layer_going_forward(index) is not None:
            return True
        if share > SINGLE_KINK + 5 * level:
            return True
        following = drift.gradient[index + 1 : index + 3]
        if index > 0 and not len(following):
            return False
        lasts = bool((following > share / 3).all())
        return lasts and share > max(LASTING_KINK, JUMP * level)

    def is_forward_identical(self, index: int) -> bool:
        drift = self.drift
        if drift.loss[index] != 0:
            return False
        activations = largest(drift.activations[index])
        if np.isnan(activations):
            # every= passed over this step, so the steps before it must tell.
            return index > 0 and bool(self.is_identical_so_far[index - 1])
        return activations == 0

    def first_layer_going_forward(self, index: int) -> Key | None:
        drift = self.drift
        before = largest(drift.activations[max(0, index - 3) : index].T)
        least = max(drift.rounding / 4, drift.level[index] / JUMP)
        parted = drift.activations[index] > JUMP * np.fmax(before, least)
        return drift.runs[0].layers[parted.argmax()] if parted.any() else None

    def in_computation(self, index: int) -> Parting:
        drift = self.drift
        if layer := self.first_layer_going_forward(index):
            parting = Parting(
                "forward",
                f"Going forward, they first part at the output of {quoted(layer.name)}.",
                "Compare that layer, and the code just before it, with gradprobe.compare.",
                [layer.name],
            )
        elif drift.loss[index] > self.own_loss_limit[index]:
            parting = self.in_loss(index)
        else:
            parting = self.in_backward(index)
        if factor := self.factor(index):
            first, second = self.steps(index)
            parting.factor = factor
            parting.advice = (
                f"The second's gradient is {factor_in_words(factor)} the first's: "
                f"{question_about(factor, (first.loss, second.loss))}"
            )
        elif not self.is_forward_identical(index):
            self.allow_for_chance(index, parting)
        return parting

    def in_loss(self, index: int) -> Parting:
        first, second = self.steps(index)
        losses = "{} against {}".format(*contrasted(first.loss or 0, second.loss or 0))
        # At a step that every= passed over, other weights show only as another loss.
        if index > 0 and (first.table is None or second.table is None):
            return Parting(
                None,
                f"The losses are {losses}. That step was not recorded in both, so the cause "
                "may be the update before it, the data, the forward pass or the loss.",
                "Record both with every=1 to tell.",
            )
        seen = f"The layers' outputs are of the same size, but the losses are {losses}."
        if np.isnan(self.drift.activations[index]).all():
            seen = (
                f"The losses are {losses}. The layers' outputs could not be compared, "
                "so the cause may lie in the forward pass."
            )
        advice = (
            "Compare the targets, the terms of the loss and what it is divided by. With "
            "micro-batches or ranks, a mean of means is wrong unless their counts are equal."
        )
        return Parting("loss", seen, advice)

    def in_backward(self, index: int) -> Parting:
        drift = self.drift
        limit = max(JUMP * drift.level[index], drift.gradient[index] / JUMP)
        limit = min(limit, drift.gradient[index] / 2)
        layers = drift.runs[0].layers
        names = names_above(layers, drift.output_gradients[index], limit)[::-1]
        parameters = self.parameters_above(drift.gradients[index], limit)[::-1]
        before = "No difference is seen up to the loss."
        if math.isnan(drift.loss[index]):
            before = "The losses could not be compared, so the cause may lie earlier."
        if any(step.table is None for step in self.steps(index)):
            return Parting(
                "backward",
                f"{before} That step was not recorded in both, so no layer can be named.",
                "Look at zero_grad, or record both with every=1 to tell.",
            )
        if not names:
            where = (
                f"the gradients of {listed(parameters)}" if parameters else "the norm"
            )
            return Parting(
                "backward",
                f"{before} They differ in {where}, but at no layer's output.",
                "Look at whatever fills or clears .grad: zero_grad, a hook, a frozen "
                "parameter, or the averaging over ranks.",
                parameters,
            )
        place = max(i for i, key in enumerate(layers) if key.name == names[0])
        later = [key.name for key in layers[place + 1 : place + 2]]
        return Parting(
            "backward",
            f"{before} Going backward, they first part at the output of {quoted(names[0])}.",
            f"Look at the backward pass of what comes after it: {listed(later) or 'the loss'}.",
            [names[0], *later],
        )

    def factor(self, index: int) -> float | None:
        """The second over the first, if it is the same for every parameter."""
        drift = self.drift
        first, second = (norms[index] for norms in drift.both("gradients"))
        usable = drift.is_signal[index] & np.isfinite(first) & np.isfinite(second)
        if np.count_nonzero(usable) < 2 or not first[usable].all():
            return None
        ratios = second[usable] / first[usable]
        factor = float(np.median(ratios))
        spread = abs(ratios - factor).max()
        is_plain = spread <= min(
            JUMP * drift.level[index] * factor, abs(factor - 1) / JUMP
        )
        return factor if is_plain else None

    def allow_for_chance(self, index: int, parting: Parting) -> None:
        first, second = self.drift.prints[0][index], self.drift.prints[1][index]
        if first is None or second is None:
            types = self.drift.runs[0].history.facts.types
            if any("Dropout" in types.get(name, "") for name in parting.names[:1]):
                parting.doubt = "That is a dropout layer, and the masks may differ."
            return
        if first.random_state is None and second.random_state is None:
            return
        if first.random_state is None or second.random_state is None:
            label = "second" if first.random_state is None else "first"
            parting.advice = (
                f"Only the {label} draws random numbers. Is its dropout on?"
            )
        elif not self.drift.is_split_alike(index):
            parting.doubt = (
                "But dropout is on, or other noise, and a batch that is split otherwise "
                "gets other random numbers. Set dropout to 0, and run both again."
            )
        elif first.random_state != second.random_state:
            parting.lost = "the random state"
            parting.seen += (
                " Dropout is on, or other noise, and the random states differ."
            )
            parting.advice = "Look for what draws random numbers in one run only."
            if self.is_resumed:
                parting.advice = (
                    "Save torch.get_rng_state() and the GPU's, and restore them."
                )
            elif index == 0:
                parting.doubt = (
                    "Seed both runs alike or set dropout to 0, and run again."
                )
