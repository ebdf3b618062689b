"""Faults of 16-bit numbers, and of the GradScaler that goes with them."""

import math
from collections.abc import Iterator
from statistics import median

from ...data import Step
from ...data.evidence.layers import TinyHalfGradients
from ...data.evidence.loop import Action
from ...data.phrases import count, listed, quoted, share, size
from .. import order
from .. import thresholds as limit
from ..case import Case
from ..rule import FADING, WRECK, Claim, Group, Harm, Rule, Standing


class NeverUnscaled(Rule):
    """*Needs watch.* The optimizer is given gradients that still carry the loss scale."""

    kind = "never-unscaled"
    group = Group.SIXTEEN_BITS
    standing = Standing(42, {"large-updates", *WRECK})
    certain_after = limit.LOOP
    has_line = True
    for_each_turn = True
    example = """
         scaler = torch.amp.GradScaler("cpu")

         def train_step(step):
             optimizer.zero_grad()
             scaler.scale(loss_at(step)).backward()
        -    optimizer.step()
        +    scaler.step(optimizer)
        +    scaler.update()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        steps = [
            step for step in case.recorded if (step.scale or 0) >= limit.LEAST_SCALE
        ]
        swollen = [step for step in steps if is_still_scaled(step)]
        if 2 * len(swollen) > len(steps):
            step = swollen[0]
            yield Claim(
                f"At step {step.number} the gradient's norm is {size(step.norm or 0)}, but "
                f"the optimizer is given that times the loss scale, {step.scale:,.0f}. "
                "Nothing unscales it before the update.",
                "Call scaler.step(optimizer) and scaler.update(), in place of "
                "optimizer.step().",
                step=step.number,
                line=order.line_of(case.calls_at(step), Action.UPDATE),
            )


def is_still_scaled(step: Step) -> bool:
    if not (step.norm and step.norm_at_update and step.scale):
        return False
    return math.isclose(step.norm_at_update, step.norm * step.scale, rel_tol=0.01)


class Underflow(Rule):
    """*Needs watch.* With no ``GradScaler``, float16 gradients at the first step lie at
    :ref:`the bottom of that format's range <precision-underflow>`. It is a note if under a
    quarter of the layers are hit.
    """

    kind = "underflow"
    group = Group.SIXTEEN_BITS
    standing = Standing(72, FADING)
    example = """
         rate = 1000  # makes up for the small loss

         def loss_at(step):
        -    with torch.autocast("cpu", torch.float16):
        +    with torch.autocast("cpu", torch.bfloat16):
                 return 1e-4 * F.cross_entropy(model(x), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        for step, event in case.events(TinyHalfGradients)[:1]:
            values = event.shares
            if step.scale or step.loss == 0:
                return
            # None is a gradient that is all 0, which other faults can cause as well.
            shares = dict(zip(event.names, values))
            hit = [name for name in shares if (shares[name] or 0) >= limit.UNDERFLOW]
            is_all_lost = all(value is None for value in values) and is_smooth(case)
            if is_all_lost:
                hit = event.names
                seen = f"At step {step.number}, every float16 gradient is exactly 0."
            elif hit:
                seen = (
                    f"At step {step.number}, the float16 gradients of {listed(hit)} underflow. "
                    f"At {quoted(hit[0])}, {share(shares[hit[0]] or 0)} of the values that "
                    "are left are about 1e-7, and anything smaller has become 0."
                )
            else:
                return
            affected = sum(shares[name] is None or name in hit for name in shares)
            yield Claim(
                seen,
                "No GradScaler is in use to lift them into range. Add one, or use bfloat16.",
                hit,
                step.number,
                is_problem=4 * affected >= len(shares),
            )


def is_smooth(case: Case) -> bool:
    """Whether nothing between the last layers and the loss could give a slope of 0."""
    operations = {word for head in case.heads for word in case.operations_after(head)}
    return not operations & {"relu", "clamp", "round", "floor", "ceil", "trunc", "sign"}


class RoundedAway(Rule):
    """Even its best update changes under a tenth of the elements of a 16-bit parameter: the
    steps are :ref:`too small for it to hold <precision-rounding>`. It is a note during a
    warm-up, or if only normalization layers are hit.
    """

    kind = "rounded-away"
    group = Group.SIXTEEN_BITS
    standing = Standing(82, {"small-updates", "not-updated"}, Harm.STALL)
    example = """
         rate = 1e-3
        -model = model.bfloat16()

         def loss_at(step):
             with torch.autocast("cpu", torch.bfloat16):
                 return F.cross_entropy(model(x), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        facts = case.facts
        slow = [
            name
            for name, moved in facts.moved.items()
            if moved < limit.MOVED
            and name in facts.parameters
            and facts.parameters[name].dtype.endswith("float16")
            and not facts.is_bias(name)
            and name not in case.not_optimized
        ]
        if not slow or len(case.steps) == 1 and case.is_warming_up:
            return
        unchanged = 1 - median(facts.moved[name] for name in slow)
        yield Claim(
            f"In {count(len(slow), facts.parameters[slow[0]].dtype + ' parameter')}, even the "
            f"best update leaves {share(unchanged)} of the elements unchanged: {listed(slow)}.",
            "The steps are too small for 16 bits to hold, and round away. Keep the weights in "
            "float32, and use autocast.",
            slow,
            # A normalization layer's scale, near 1, is the first to stick, and matters least.
            is_problem=any(map(facts.is_weight, slow)) and not case.is_warming_up,
        )
