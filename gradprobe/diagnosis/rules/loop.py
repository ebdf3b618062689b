"""A training loop whose updates are missing, or have a rate of 0."""

from collections.abc import Iterator

from ...data.evidence.loop import Action
from ...data.phrases import count, size
from .. import order
from .. import thresholds as limit
from ..case import Case
from ..rule import Claim, Group, Harm, Rule, Standing


class NoUpdate(Rule):
    """*Needs watch.* Three or more backward passes ran, and nothing changed the weights.
    Either ``optimizer.step()`` is missing, or the optimizer belongs to another copy of the
    model. It is a note if the gradient goes on to an input or to another model, as in style
    transfer.

    If updates stop while backward passes go on, it is a note. It is a problem if the
    optimizer is seen to step on parameters that the model has replaced.
    """

    kind = "no-update"
    group = Group.LOOP
    standing = Standing(81, {"not-updated"}, Harm.STALL)
    example = """
         def train_step(step):
             optimizer.zero_grad()
             loss_at(step).backward()
        +    optimizer.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        if any(step.updated_by for step in case.steps):
            yield from after_last_update(case)
        if any(step.updated_by != [] for step in case.steps):
            return
        passes = sum(step.passes or 0 for step in case.steps)
        if passes >= limit.LOOP and "parameter" in case.kinds_reached:
            line = order.line_of(case.calls_at(case.steps[-1]), Action.BACKWARD)
            seen = (
                f"In {count(passes, 'backward pass')}, no optimizer stepped on this model, "
                "and its weights never changed."
            )
            seen += " No update follows this pass." if line else ""
            advice = (
                "If optimizer.step() is never reached, call it after backward(). If it is, "
                "that optimizer holds other parameters, such as those of a copy: build it "
                "from this model's."
            )
            if case.reaches_beyond:
                advice = (
                    "The pass also gives a gradient to an input or to another model. If "
                    "only that should learn, freeze this model with requires_grad_(False). "
                    + advice
                )
            yield Claim(seen, advice, is_problem=not case.reaches_beyond, line=line)


def after_last_update(case: Case) -> Iterator[Claim]:
    passes = case.facts.passes_after_last_update
    updated = [step for step in case.steps if step.updated_by]
    # A loop may end in the middle of a step's micro-batches.
    most = max((step.passes or 0) + (step.discarded or 0) for step in updated)
    if passes < limit.LOOP + most:
        return
    last = updated[-1].number
    seen = (
        f"The last update is at step {last}. After it, {count(passes, 'backward pass')} "
        "reached the model and changed nothing."
    )
    if case.facts.optimizer_was_stranded:
        yield Claim(
            f"{seen} The optimizer still steps, but the model's parameters were replaced, "
            "and it holds the old ones.",
            "Load weights in place, without assign=True, or make a new optimizer afterwards.",
            step=last + 1,
        )
    else:
        advice = (
            "That is fine if they serve an analysis, or train something else. If not, check "
            "that optimizer.step() is still reached, and holds this model's parameters."
        )
        yield Claim(seen, advice, step=last + 1, is_problem=False)


class ZeroRate(Rule):
    """*Needs watch.* The learning rate is 0, or next to it, at over a quarter of the steps.
    Here a warm-up starts at 0 and is never advanced.
    """

    kind = "zero-rate"
    group = Group.LOOP
    standing = Standing(45, {"alike", Harm.STALL})
    for_each_turn = True
    example = """
         def make_optimizer():
             global warm_up
             optimizer = torch.optim.SGD(model.parameters(), rate)
             warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 5, 1))
             return optimizer

         def train_step(step):
             optimizer.zero_grad()
             loss_at(step).backward()
             optimizer.step()
        +    warm_up.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        rates = {step.number: step.lr for step in case.steps if step.lr is not None}
        peak = max(rates.values(), default=0.0)
        idle = [
            number for number, rate in rates.items() if rate <= limit.NO_RATE * peak
        ]
        if len(idle) < limit.LOOP or len(idle) <= limit.IDLE_SHARE * len(rates):
            return
        amount = "next to 0" if any(rates[number] for number in idle) else "0"
        seen = (
            f"The learning rate is {amount} at {len(idle):,} of {count(len(rates), 'step')}, "
            f"first at step {idle[0]}, and those steps learn nothing."
        )
        if idle[0] == next(iter(rates)) and idle[-1] != max(rates) or not peak:
            advice = (
                "If a warm-up should raise it, check that scheduler.step() runs after each "
                "optimizer.step(), and not once an epoch or never."
            )
        else:
            seen += f" Its highest is {size(peak)}."
            advice = (
                "The rate decays too soon. Check a schedule's total number of steps, and "
                "that a decay meant for each epoch, or for once, is not applied at every batch."
            )
        yield Claim(seen, advice, step=None if not peak else idle[0])
