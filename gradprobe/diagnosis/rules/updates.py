"""Updates that are far too large or too small for the weights."""

from collections.abc import Iterator
from itertools import pairwise, takewhile

import numpy as np

from ...data import Step
from ...data.phrases import count, listed, size
from .. import thresholds as limit
from ..case import Case, spread
from ..ratios import update_ratios
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing


def at_rate(step: Step) -> str:
    return f", at a learning rate of {size(step.lr)}" if step.lr else ""


class LargeUpdates(Rule):
    """*Needs watch.* The :term:`update ratio` of a typical weight is over 0.1 and the loss
    then jumps, or it is near 1 and the loss does not fall.
    """

    kind = "large-updates"
    group = Group.LOOP
    standing = Standing(55, WRECK)
    for_each_turn = True
    example = """
        -rate = 1000
        +rate = 0.1
    """

    def check(self, case: Case) -> Iterator[Claim]:
        early = case.recorded[: limit.STEPS_FITTED]
        later = spread(case.recorded[limit.STEPS_FITTED :], limit.STEPS_FITTED)
        for ratios in update_ratios(case, early + later):
            typical = float(np.median(list(ratios.by_name.values())))
            if typical < limit.LARGE_UPDATE:
                continue
            step = ratios.step
            harm, harm_step = harm_after(case, step, typical)
            if not harm and (typical < limit.HUGE_UPDATE or has_come_down(case)):
                continue
            names = sorted(ratios.by_name, key=ratios.by_name.__getitem__, reverse=True)
            yield Claim(
                f"The update of step {step.number} changes a typical weight by "
                f"{size(typical)} times its own size{at_rate(step)}, and most of all "
                f"{listed(names[:1])}. About 0.001 is usual.{harm}",
                advice_on_large(case, step),
                case.owners(names)[:3],
                step.number,
                is_problem=bool(harm) or len(case.sound) >= limit.FIRST_STEPS,
                harm_step=harm_step,
            )
            return


def has_come_down(case: Case) -> bool:
    """A solver such as L-BFGS may be done after one step."""
    first_loss = case.steps[0].loss
    if case.loss_ends is None or first_loss is None:
        return False
    return case.is_learning or case.loss_ends[1] < limit.LEARNING * first_loss


def advice_on_large(case: Case, step: Step) -> str:
    first_loss = case.steps[0].loss
    if first_loss is not None and first_loss > limit.HUGE_LOSS:
        return (
            f"The loss begins at {size(first_loss)}, before any update. Standardize the "
            "targets, and if the loss is a sum, make it a mean."
        )
    tenth = f", {size(step.lr / 10)}" if step.lr else ""
    return (
        f"Run again at a tenth of the learning rate{tenth}. If the loss then falls "
        "steadily, the rate was too high."
    )


def harm_after(case: Case, step: Step, typical: float) -> tuple[str, int | None]:
    """A sentence on what went wrong in the next steps, if anything did, and when."""
    soon = range(step.number + 1, step.number + 1 + limit.STEPS_FITTED)
    losses = {s.number: s.loss for s in case.sound if s.loss is not None}
    before = [losses[number] for number in losses if number <= step.number]
    after = [losses[number] for number in soon if number in losses]
    is_ruined = case.ruin is not None and case.ruin.number in soon
    if not before or not after or min(before + after) <= 0:
        is_fatal = is_ruined and typical > 1
        return " Soon after, the run breaks down." if is_fatal else "", None
    # Once the loss has come down, this update is not to blame for what follows.
    after = list(takewhile(lambda loss: loss > limit.LEARNING * before[-1], after))
    # The larger the update, the less further proof is needed.
    factor = limit.LOSS_JUMP if typical < limit.HUGE_UPDATE else limit.LOSS_RISE
    ceiling = factor * max(before[-limit.FIRST_STEPS :])
    has_recovered = case.is_learning and not is_ruined and typical < limit.HUGE_UPDATE
    # A loss that creeps up is being climbed, not overshot.
    is_sudden = any(b > 2 * a for a, b in pairwise([before[-1], *after]))
    if not is_sudden or has_recovered or max(after) <= ceiling:
        return "", None
    jump = next(number for number in soon if losses.get(number, 0) > ceiling)
    return f" The loss then jumps from {size(before[-1])} to {size(max(after))}.", jump


class SmallUpdates(Rule):
    """*Needs watch.* Most weights change by about a millionth of their size or less, and the
    loss does not fall. Up to ten millionths, it is a note. A warm-up that is still rising
    is exempt, and so is a model with weights that begin at 0, such as LoRA's.
    """

    kind = "small-updates"
    group = Group.LOOP
    standing = Standing(83, {"not-updated"}, Harm.STALL)
    for_each_turn = True
    example = """
        -rate = 1e-7
        +rate = 0.1
    """

    def check(self, case: Case) -> Iterator[Claim]:
        steps = update_ratios(case, spread(case.recorded, limit.STEPS_FITTED))
        steps = [ratios for ratios in steps if ratios.step.lr != 0]
        if len(steps) < limit.LOOP or case.is_learning or case.is_warming_up:
            return
        # What feeds a weight that began at 0 barely moves at first, and it is all that we see.
        if any(map(case.facts.is_weight, case.zero_at_start)):
            return
        best = max(steps, key=lambda ratios: ratios.quantile(0.75))
        ratio = best.quantile(0.75)
        if ratio >= limit.SMALL_UPDATE_NOTE:
            return
        step = best.step
        advice = (
            "Run again at a hundred times the learning rate. If the loss then falls, "
            "the rate was too low."
        )
        if step.norm and step.norm_at_update and step.norm_at_update < step.norm / 100:
            advice = (
                f"The gradient's norm is {size(step.norm)}, but the optimizer is given "
                f"{size(step.norm_at_update)}. "
                + (
                    f"Raise the clip's limit of {step.clip_limit:g}."
                    if step.clip_limit
                    else "Look for what shrinks it between backward() and the update."
                )
            )
        elif step.loss is not None and 0 <= step.loss < 1e-4:
            advice = (
                f"The loss is only {size(step.loss)}. Check that it is not scaled down."
            )
        yield Claim(
            f"Even the largest update changes most weights by no more than {size(ratio)} of "
            f"their size{at_rate(step)}. About 0.001 is usual, and the loss is not falling.",
            advice,
            is_problem=ratio < limit.SMALL_UPDATE_PROBLEM,
        )


class NotUpdated(Rule):
    """Always a note. A weight has a gradient, but no sampled update changed it. The recorder
    compares 1,024 elements of each parameter at the first updates, then the 16th, the 32nd
    and so on.
    """

    kind = "not-updated"
    group = Group.LOOP
    standing = Standing(91, harm=Harm.STALL)
    example = """
         def make_optimizer():
             return torch.optim.SGD([
        -        {"params": model[0].parameters(), "lr": 0.0},
        +        {"params": model[0].parameters(), "lr": 0.01},
                 {"params": model[2].parameters(), "lr": 0.1},
             ])
    """

    def check(self, case: Case) -> Iterator[Claim]:
        facts = case.facts
        still = [
            name
            for name, moved in facts.moved.items()
            if not moved and facts.is_weight(name) and name not in case.not_optimized
        ]
        # Under watch, each recorded step has the update too.
        moved_later = case.moved(still, case.recorded)
        still = [name for name in still if name not in moved_later]
        if not still or all(step.lr == 0 for step in case.steps):
            return
        yield Claim(
            f"No update was seen to change {count(len(still), 'weight')} that had a gradient: "
            f"{listed(still)}.",
            "Print their group's learning rate. If it is not 0, their gradients are too "
            "small to move them.",
            still,
            is_problem=False,
        )
