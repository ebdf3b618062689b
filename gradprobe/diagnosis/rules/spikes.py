"""Sudden jumps of the loss or of the gradient's norm."""

from collections.abc import Iterator
from itertools import pairwise

from ...data import Status, Step
from ...data.evidence.layers import ModelChanged
from ...data.phrases import listed, shortened, size
from .. import order
from .. import thresholds as limit
from ..case import Case
from ..examples import add_rows, looks_at, rows_of, standing_out
from ..jumps import FACTORS, Jump, jumps
from ..ratios import largest_update_before
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing

WORDS = {"norm": "the gradient's norm", "loss": "the loss"}
NOTICED_AS = "the spike at step {step}"
AFTERMATH: set[str | Harm] = {"large-updates", *WRECK}


class Spike(Rule):
    """The gradient's norm, or under ``watch`` the loss, jumps far above the 16 steps before
    it. The finding gives the step, the size, and the layers that hold most of the gradient.
    Under ``watch`` it also gives the rows of the batch that did it, or says that none
    stands out. See :doc:`/advanced/loss_spikes_tutorial`.

    It is a problem if the jump is large against the start of the run too. It is a note if
    clipping limited the harm, or if the loss already leaps between batches and stays below
    its start. Where no row stands out, it is also a note at the very first step, or if it
    comes at even intervals, as when a target network is refreshed. Runs whose steps take turns,
    as a GAN's do, are not judged.
    """

    kind = "spike"
    group = Group.TIME
    standing = Standing(84, harm=Harm.WRECK, noticed_as=NOTICED_AS)
    example = """
         def loss_at(step):
             inputs = 255 * x if step == 2 else x  # one batch was not rescaled
        +    inputs = inputs / inputs.std()
             return F.cross_entropy(model(inputs), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        end = case.ruin.number if case.ruin else case.steps[-1].number + 1
        found = [jump for jump in jumps(case.steps) if jump.step.number < end]
        # Where two players take turns, each turn has a level of its own.
        if not found or case.takes_turns:
            return
        serious = [jump for jump in found if jump.is_serious]
        if serious:
            step = min((jump.step for jump in serious), key=lambda each: each.number)
        else:
            step = max(found, key=lambda jump: jump.value / jump.usual).step
        own = [jump for jump in found if jump.step is step]
        numbers = sorted({jump.step.number for jump in found})
        names = carriers(case, step)
        seen = describe(own, names, numbers)
        claim = Claim(seen, "", names, step.number, is_problem=bool(serious))
        claim.advice = advise(case, own[0], numbers, claim)
        if was_clipped(step) and not lasts(case, own[0]):
            claim.advice += " Clipping has limited the harm."
            claim.is_problem = False
        yield claim


def describe(own: list[Jump], names: list[str], numbers: list[int]) -> str:
    phrases = [
        f"{WORDS[jump.quantity]} jumps from its usual {size(jump.usual)} to "
        f"{size(jump.value)} ({size(jump.value / jump.usual)} times as much)"
        for jump in own
    ]
    seen = f"At step {own[0].step.number}, {', and '.join(phrases)}."
    if names:
        seen += f" Most of that gradient is in {listed(names)}."
    if others := [str(number) for number in numbers if number != own[0].step.number]:
        seen += f" It also spikes at step{'s' if len(others) > 1 else ''} {shortened(others)}."
    return seen


def advise(case: Case, jump: Jump, numbers: list[int], claim: Claim) -> str:
    """Also adds to the claim what the steps around the spike show."""
    step = jump.step
    if step.event(ModelChanged):
        claim.is_problem = False
        return "The model's layers changed at that step, so a jump is to be expected."
    claim.standing = Spike.standing
    if rows := standing_out(step):
        add_rows(claim, rows)
        noticed_as = f"{NOTICED_AS} (from {rows_of(rows)})"
        claim.standing = claim.standing._replace(noticed_as=noticed_as)
    if step is case.steps[0] and not rows:
        claim.is_problem = False
        return (
            "No step comes before it, so this may only be a quick start. Run again with "
            "the data in another order, to see whether the first batch is to blame."
        )
    if lead_up := what_led_up(case, step):
        return lead_up
    if is_out_of_calm(case, step):
        claim.standing = claim.standing._replace(rank=54, explains=AFTERMATH)
    if rows:
        advice = "Look at the inputs and the targets there."
        is_guarded = any(map(order.is_clip, case.calls_at(step))) or was_clipped(step)
        if claim.is_problem and not is_guarded:
            advice += " clip_grad_norm_ would limit the harm."
        return advice
    if looks_at(step):
        claim.seen += " No row of the batch stands out: the whole batch did it."
    if period := period_of(numbers):
        claim.is_problem = False
        return (
            f"The spikes come every {period} steps. Look at what the loop does that often, "
            "such as refreshing targets, restarting a schedule or ending an epoch."
        )
    return (
        "Run again with the data in another order. If the spike moves with its batch, "
        "look at how that batch is prepared. If not, look at the optimizer: try a lower "
        "learning rate."
    )


def what_led_up(case: Case, step: Step) -> str:
    rates = [s.lr for s in case.steps if s.number < step.number and s.lr]
    rates = rates[-limit.RECENT_STEPS :]
    if rates and rates[-1] > limit.LOSS_RISE * min(rates):
        return (
            f"Just before, the learning rate rose from {size(min(rates))} to "
            f"{size(rates[-1])}. Run again with a lower peak, and see if the spike goes."
        )
    norms = [s.norm for s in case.sound if s.number <= step.number and s.norm]
    climb = norms[-limit.LOOP - 1 :]
    rises = [later > limit.CLIMB * earlier for earlier, later in pairwise(climb)]
    # Noise may rise a few times in a row too, but not beyond all that came before.
    before = norms[-limit.SPIKE_WINDOW : -limit.LOOP]
    if before and all(rises) and climb[-2] > limit.CLIMB * max(before):
        return (
            "It builds up over several steps, as when updates overshoot. Run again at a "
            "lower learning rate, and see if it goes."
        )
    return ""


def is_out_of_calm(case: Case, step: Step) -> bool:
    """If so, a large update at that step or later is the spike's effect, not its cause."""
    is_early = step.number < case.steps[0].number + limit.FIRST_STEPS
    return not is_early and largest_update_before(case, step) < limit.LARGE_UPDATE


def was_clipped(step: Step) -> bool:
    if step.norm and step.norm_at_update:
        return step.norm_at_update < step.norm / 2
    return bool(step.norm and step.clip_limit and step.clip_limit < step.norm / 2)


def lasts(case: Case, jump: Jump) -> bool:
    """Whether the next step is still high, so that more than one batch has changed."""
    following = next((s for s in case.steps if s.number > jump.step.number), None)
    value = getattr(following, jump.quantity, None)
    return value is not None and not value < FACTORS[jump.quantity] * jump.usual


def period_of(numbers: list[int]) -> int | None:
    """The interval at which spikes come, if they keep to one."""
    gaps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) == 2:
        gaps.add(numbers[0])  # two are enough if the run's start keeps time with them
    return gaps.pop() if len(gaps) == 1 and min(gaps) > 1 else None


def carriers(case: Case, step: Step) -> list[str]:
    """The fewest layers that hold most of the step's squared parameter gradient."""
    if step.table is None or not step.norm:
        return []
    shares: dict[str, float] = {}
    for key, row in step.table.items():
        if key.kind == "parameter" and row.status is Status.OK and row.norm:
            layer = case.owner(key.name)
            shares[layer] = shares.get(layer, 0.0) + (row.norm / step.norm) ** 2
    names: list[str] = []
    for layer in sorted(shares, key=shares.__getitem__, reverse=True):
        if sum(shares[name] for name in names) < limit.CARRIED:
            names.append(layer)
    return names
