"""A clip that comes at the wrong moment."""

from collections.abc import Iterator

from ...data import Step
from ...data.evidence.loop import Action, LoopCall, LoopOrder
from ...data.phrases import place, size
from .. import order
from .. import thresholds as limit
from ..case import Case
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing


class MisplacedClip(Rule):
    """*Needs watch.* The gradients are clipped after the update, or before ``backward()``
    has made them. The optimizer then uses them unclipped. It is a note if the step has
    another clip in the right place.
    """

    kind = "misplaced-clip"
    group = Group.LOOP
    standing = Standing(46, {"large-updates", *WRECK})
    certain_after = limit.LOOP
    has_line = True
    example = """
         def train_step(step):
             optimizer.zero_grad()
             loss_at(step).backward()
        +    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
             optimizer.step()
        -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        orders = [event.calls for _, event in case.events(LoopOrder)]
        clips = [
            (call, has_new, calls)
            for calls in orders
            if order.last(calls, Action.BACKWARD)
            for call, has_new in order.with_new_gradients(calls)
            if order.is_clip(call)
        ]
        useful = [call for call, has_new, _ in clips if has_new]
        for clip, has_new, calls in clips:
            # One line may clip at every micro-batch, or for two optimizers in turn.
            if has_new or any(clip.line == other.line for other in useful):
                continue
            backward = order.line_of(calls, Action.BACKWARD)
            is_early = order.is_written_above(clip.line, backward)
            when = "before backward() makes them" if is_early else "after the update"
            seen = f"The gradients are clipped {when}, so this call limits no update."
            if useful and len(case.turns) == 1:
                advice = f"Another clip{place(useful[0].line)} does. Remove this one."
                yield Claim(seen, advice, is_problem=False, line=clip.line)
            else:
                advice = "Move it between backward() and optimizer.step()."
                yield Claim(seen, advice, line=clip.line)
            return


class ClippedWhileScaled(Rule):
    """*Needs watch.* The gradients were :ref:`clipped before they were unscaled
    <precision-clipping>`, so the optimizer is given the limit divided by the loss scale.
    It is a note if no call of the clip was recorded, and only the norms suggest it.
    """

    kind = "clipped-while-scaled"
    group = Group.SIXTEEN_BITS
    standing = Standing(43, {Harm.STALL})
    certain_after = limit.LOOP
    has_line = True
    for_each_turn = True
    example = """
         scaler = torch.amp.GradScaler("cpu")

         def train_step(step):
             optimizer.zero_grad()
             scaler.scale(loss_at(step)).backward()
        +    scaler.unscale_(optimizer)
             nn.utils.clip_grad_norm_(model.parameters(), 1.0)
             scaler.step(optimizer)
             scaler.update()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        steps = [step for step in case.recorded if step.scale and step.norm_at_update]
        shrunk = [step for step in steps if is_shrunk(step)]
        if 2 * len(shrunk) <= len(steps):
            return
        step = shrunk[0]
        seen = (
            f"At step {step.number} the gradient's norm is {size(step.norm or 0)}, but the "
            f"optimizer is given {size(step.norm_at_update or 0)}."
        )
        calls = order.after_backward(case.calls_at(step))
        advice = "call scaler.unscale_(optimizer) before you clip."
        if clip := clip_before_unscaling(calls):
            seen += f" It is clipped while it still carries the loss scale, {step.scale:,.0f}."
            advice = f"Move the clip after unscaling: {advice}"
            yield Claim(seen, advice, step=step.number, line=clip.line)
        elif not any(map(order.is_clip, calls)):
            advice = f"If your limit is not that small, {advice}"
            yield Claim(seen, advice, step=step.number, is_problem=False)


def is_shrunk(step: Step) -> bool:
    """A limit that is itself multiplied by the scale clips as it should."""
    at_update = step.norm_at_update or 0
    return at_update < min(limit.LEAST_CLIP, (step.norm or 0) / 2)


def clip_before_unscaling(calls: list[LoopCall]) -> LoopCall | None:
    for call in calls:
        if call.action is Action.UNSCALE:
            return None
        if order.is_clip(call):
            return call
    return None
