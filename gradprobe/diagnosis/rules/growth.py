"""Runs whose gradients or loss grow as training goes on."""

from collections.abc import Iterator
from statistics import median

from ...data import Step
from ...data.phrases import listed, size
from .. import thresholds as limit
from ..case import Case
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing
from .depth import DIVERGING, over_depth
from .spikes import carriers


class Exploding(Rule):
    """The gradient grows from layer to layer, is huge everywhere, or grows a thousandfold
    during the run and stays there. A milder slope is a note.
    """

    kind = "exploding"
    group = Group.DEPTH
    standing = Standing(
        52, {"large-updates", "underflow", *WRECK}, noticed_as="the exploding gradients"
    )
    for_each_turn = True
    example = """
         layers = []
         for _ in range(12):
             linear = nn.Linear(16, 16)
        -    nn.init.normal_(linear.weight, std=2)
        +    nn.init.normal_(linear.weight, std=0.25)
             layers += [linear, nn.ReLU()]
         model = nn.Sequential(*layers, nn.Linear(16, 2))
    """

    def check(self, case: Case) -> Iterator[Claim]:
        yield from over_depth(case, grows=True)
        yield from diverging(case)


def diverging(case: Case) -> Iterator[Claim]:
    norms = [(step, step.norm) for step in case.since_change if step.norm is not None]
    if len(norms) < 2:
        return
    start = norms[0][1]
    ceiling = limit.GROWTH * max(start, 1)
    high = [(step, norm) for step, norm in norms if norm > ceiling]
    # One high step that passes is a spike, and so is a jump from nowhere.
    is_lasting = len(high) >= limit.LOOP and has_climbed(norms, ceiling)
    if not high or not (is_lasting or high[-1][0] is norms[-1][0] and case.ruin):
        return
    first = high[0][0]
    peak_step, peak = max(high, key=lambda each: each[1])
    names = carriers(case, peak_step)
    seen = (
        f"The gradient's norm grows from {size(start)} at the start to {size(peak)} at "
        f"step {peak_step.number}"
    )
    seen += f", most of it in {listed(names)}." if names else "."
    advice = (
        "Run again at a tenth of the learning rate. If the norm then stays down, the "
        "updates overshot. If not, check the signs of the loss and of the update."
    )
    yield Claim(seen, advice, names, first.number, standing=DIVERGING)


def has_climbed(norms: list[tuple[Step, float]], ceiling: float) -> bool:
    """Whether the norm is still high at the step after it first passes the ceiling."""
    values = [norm for _, norm in norms]
    first = next(place for place, norm in enumerate(values) if norm > ceiling)
    return median(values[first : first + limit.LOOP]) > ceiling


class RisingLoss(Rule):
    """*Needs watch.* Over 20 steps or more, the loss has tripled. That is a problem for a
    cross-entropy. For other losses it is a note, since their targets may move.
    """

    kind = "rising-loss"
    group = Group.TIME
    standing = Standing(62, {"dead-units", "saturated", "spike"}, Harm.WRECK)
    example = """
         def make_optimizer():
        -    return torch.optim.Adam(model.parameters(), 0.02, maximize=True)
        +    return torch.optim.Adam(model.parameters(), 0.02)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        ends = case.loss_ends
        if ends is None or len(case.since_change) < limit.STEPS_FITTED:
            return
        # Two players' losses rise and fall against each other.
        if case.takes_turns or case.reaches_beyond:
            return
        highest_at_start = max(
            step.loss or 0 for step in case.since_change[: limit.LOOP]
        )
        if ends[1] <= limit.LOSS_RISE * highest_at_start:
            return
        advice = (
            "Run again at a tenth of the learning rate. If it still rises, check the "
            "update's sign."
        )
        classifies = any(outline.classifies for outline in case.outlines)
        if not classifies:
            advice += (
                " Where the targets move, as in reinforcement learning, this is normal."
            )
        yield Claim(
            f"The loss rises from {size(ends[0])} at the start to {size(ends[1])} at the end.",
            advice,
            is_problem=classifies and ends[1] > 1,
        )
