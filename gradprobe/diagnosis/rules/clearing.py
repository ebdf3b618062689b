"""Gradients that are cleared too soon, or not at all."""

import math
from collections.abc import Iterator

from ...data import Step
from ...data.evidence.loop import Action, LoopCall, LoopOrder
from ...data.phrases import count, listed, place
from .. import order
from .. import thresholds as limit
from ..case import Case
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing


class ClearedEarly(Rule):
    """*Needs watch.* ``backward()`` made gradients, and they were gone when the optimizer
    stepped. The order must be ``zero_grad()``, ``backward()``, ``step()``.
    """

    kind = "cleared-early"
    group = Group.LOOP
    standing = Standing(40, {"alike", "zero", Harm.STALL})
    certain_after = limit.LOOP
    has_line = True
    for_each_turn = True
    example = """
         def train_step(step):
        +    optimizer.zero_grad()
             loss_at(step).backward()
        -    optimizer.zero_grad()
             optimizer.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        steps = [s for s in case.sound if s.norm and s.norm_at_update is not None]
        empty = [step for step in steps if step.norm_at_update == 0]
        # An optimizer whose weights get no gradient finds none, though none was cleared.
        if 2 * len(empty) <= len(steps) or not case.trained_parameters:
            return
        claim = what_clears(case.calls_at(empty[-1]))
        claim.seen = (
            f"At {len(empty):,} of {count(len(steps), 'measured step')}, backward() made "
            f"gradients, but they were gone when the optimizer stepped. {claim.seen}"
        ).strip()
        claim.step = empty[0].number
        yield claim


def what_clears(calls: list[LoopCall]) -> Claim:
    between = order.after_backward(calls)
    backward = order.line_of(calls, Action.BACKWARD)
    update = order.line_of(calls, Action.UPDATE)
    if clear := order.last(between, Action.CLEAR):
        comes_first = order.is_written_above(clear.line, update)
        if comes_first and order.is_written_above(update, backward):
            advice = f"Move it after backward(){place(backward)}."
            return Claim("It steps before backward().", advice, line=update)
        advice = f"Move it before backward(){place(backward)}."
        return Claim("zero_grad() comes between the two.", advice, line=clear.line)
    for clip in filter(order.is_clip, between):
        if clip.limit == 0:
            advice = "A limit of 0 does not switch clipping off. Skip the call instead."
            return Claim("They are clipped to 0.", advice, line=clip.line)
    suspect = "code that writes to .grad" if calls else "a zero_grad()"
    return Claim("", f"Look for {suspect} between backward() and optimizer.step().")


class NotCleared(Rule):
    """A gradient that one update used is still there for the next. :doc:`Gradients add up
    </beginner/zero_grad_tutorial>` until you clear them.
    """

    kind = "not-cleared"
    group = Group.LOOP
    standing = Standing(41, {"large-updates", "never-unscaled", *WRECK})
    certain_after = 1
    has_line = True
    example = """
         def train_step(step):
        +    optimizer.zero_grad()
             loss_at(step).backward()
             optimizer.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        if not (names := case.facts.uncleared):
            return
        seen = (
            f"After an update, the gradients of {listed(case.owners(names))} were still "
            "there when the next backward pass began. So each update also applies the old "
            "gradients again."
        )
        orders = [case.calls_at(step) for step in case.steps_that_train(names[0])]
        clears = [order.last(calls, Action.CLEAR) for calls in orders]
        updates = [order.line_of(calls, Action.UPDATE) for calls in orders]
        line = next(filter(None, updates), None)
        advice = "Call optimizer.zero_grad() once for each optimizer.step()."
        covering = [clear for clear in clears if clear and clear.covers_all]
        is_always_called = len(covering) == len(orders)
        # A framework's own call, as before validation, is not the user's to move.
        covering = [each for each in covering if not is_librarys(each)]
        clears = [each for each in clears if each and not is_librarys(each)]
        if len(case.turns) > 1 or is_always_called:
            seen += " This is their update." if line else ""
            advice = "Each optimizer needs its own zero_grad(), once for each step()."
        elif covering:
            seen += f" This zero_grad() runs at only {len(covering):,} of "
            seen += f"{count(len(orders), 'step')}."
            advice = (
                "Move it into the loop over batches, so that it runs for each update."
            )
            line = covering[0].line
        elif partial := next(filter(None, clears), None):
            seen += " This zero_grad() does not cover them."
            advice = "Clear their optimizer as well, or call model.zero_grad()."
            line = partial.line
        elif line and case.events(LoopOrder):
            seen += " No zero_grad() follows this update."
        yield Claim(seen, advice, names, line=line)


def is_librarys(call: LoopCall) -> bool:
    return call.line is not None and call.line.in_library


class Discarded(Rule):
    """Half or more of the backward passes were cleared before any update used them. Under
    ``watch`` it is a problem from two thirds on. It says nothing if the passes also reach
    an input or another model, as in adversarial training and GANs.
    """

    kind = "discarded"
    group = Group.LOOP
    standing = Standing(44)
    has_line = True
    example = """
         def train_step(step):
        +    optimizer.zero_grad()
             for inputs, labels in zip(x.chunk(4), y.chunk(4)):
        -        optimizer.zero_grad()
                 (F.cross_entropy(model(inputs), labels) / 4).backward()
             optimizer.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        wasteful = [step for step in case.steps if step.discarded]
        lost = sum(step.discarded or 0 for step in wasteful)
        total = lost + sum(step.passes or 0 for step in case.steps)
        if len(wasteful) < 2 or 2 * lost < total - 1 or case.reaches_beyond:
            return
        seen = (
            f"The gradients of {lost:,} of {count(total, 'backward pass')} were cleared "
            "before any update used them."
        )
        calls = case.calls_at(wasteful[-1])
        clears = [
            call.line
            for call, has_new in order.with_new_gradients(calls)
            if call.action is Action.CLEAR and has_new
        ]
        advice = (
            "To accumulate them, call zero_grad() only after optimizer.step(). To update "
            "at each batch, move optimizer.step()"
            f"{place(order.line_of(calls, Action.UPDATE))} into the loop over batches."
        )
        is_most = lost >= 2 * (total - lost)
        is_problem = is_most and any(used_as_left(case, step) for step in wasteful)
        if not is_problem:
            advice += " Some methods, such as SAM, clear gradients on purpose."
        line = next(filter(None, clears), None)
        seen += " They are cleared here." if line else ""
        yield Claim(seen, advice, [], wasteful[0].number, is_problem, line)


def used_as_left(case: Case, step: Step) -> bool:
    """If not, the script may have saved the cleared gradients, and put them back."""
    if not step.norm or not step.norm_at_update:
        return False
    if order.last(order.after_backward(case.calls_at(step)), Action.CLIP_VALUE):
        return step.norm_at_update <= step.norm
    expected = min(step.norm, step.clip_limit or math.inf)
    return math.isclose(expected, step.norm_at_update, rel_tol=1e-3)
