"""Where NaN is born: in the data, the forward pass, the loss, backward, or the update."""

import math
from collections.abc import Iterator

import numpy as np

from ...data import Key, Step
from ...data.evidence.loop import Action, ChangedBetweenUpdates
from ...data.evidence.non_finite import BadOutput
from ...data.phrases import count, joined, listed, quoted, size
from .. import order
from .. import thresholds as limit
from ..breakdown import (
    bad_rows,
    failure_of,
    first_bad_update,
    first_fault,
    maker_of,
    outputs_among,
    outputs_with_norm,
)
from ..case import Case, is_bad, table_of
from ..examples import add_rows, standing_out
from ..rule import Claim, Group, Harm, Rule, Standing

#: For each failure that the graph showed, the cause and what to try.
FAILURES = {
    "target": "The targets hold NaN or infinity. Check that batch's targets with "
    "torch.isfinite, and drop or fill such rows before the loss, not after it.",
    "ignored": "Every label in a batch is the ignore_index, so the mean loss is "
    "0 / 0. Look at that batch's labels: truncation or masking has left none.",
    "masked": "The loss reads a logit that is minus infinity: a label, or label "
    "smoothing, falls on a masked class. Check the labels against the mask.",
    "empty": "A mean is taken of an empty tensor, as when a mask selects nothing. Skip "
    "that term for such a batch.",
    "ctc": "ctc_loss finds no alignment for an example, usually because it has too few "
    "frames: it needs one for each label, and one more between equal neighbours. "
    "Downsample less, or drop such examples with zero_infinity=True.",
    "log": "A log is taken of 0 or of a negative number. Use log_softmax or logsigmoid "
    "if it is of a probability, or else clamp its argument above 0.",
    "sqrt": "A root is taken of a negative number. Clamp its argument above 0.",
    "acos": "acos or asin is given a value beyond 1. Clamp its argument to just inside "
    "-1 and 1.",
    "division": "There is a division by 0, as by the sum of a mask that selects "
    "nothing, or by a norm of 0. Clamp the divisor above 0.",
    "exp": "An exp overflows. Use logsumexp or softmax, or clamp its argument.",
    "softmax": "A softmax is given a row that is all minus infinity, or that has "
    "overflowed. Check for a mask that hides a whole row.",
    "std": "A standard deviation is taken of a single value. Skip it for such a batch.",
}
#: Operations whose result can be finite where their slope is not.
STEEP = {"sqrt", "rsqrt", "pow", "log", "exp", "acos", "asin", "atanh", "atan2", "std"}
STEEP |= {"division", "logsumexp", "svd", "eigh"}
UNMOVED = {"no-update", "not-updated", "rounded-away"}
#: A NaN that large numbers led to, which another fault may explain.
OVERFLOW = Standing(
    61, {"skipped-step", *UNMOVED}, Harm.WRECK, "the NaN or infinity at step {step}"
)
TRY_A_LOWER_RATE = (
    "Run again at a tenth of the learning rate, and see if they still grow."
)
PRINT_ARGUMENTS = "Print the least and the greatest of its arguments at that step."
FLOAT16_MAX = 65504


class NonFinite(Rule):
    """A loss, a gradient or a weight is NaN or infinite. One such step spoils all that
    follows, so the finding is about the first, and about the one that ruins the weights if the
    run recovers in between. It says in which of five places the value
    was born:

    - The data: a layer's input is bad before any weight has touched it.
    - The forward pass: float16 overflows, a log is taken of 0, or a row is all masked.
    - The loss: every output is sound, but a target is bad, or a mean is taken of nothing.
    - The backward pass: the loss is finite, but a slope is not, as that of ``sqrt`` at 0.
    - The update: the gradients are finite and then the weights are not, as with Adam on
      float16 weights, or code that rescales ``.grad`` and divides by 0.

    Under ``watch`` it gives the operation and its line, and the rows of the batch that are
    bad. A mask of minus infinity is no fault. A ``Recorder`` can place a NaN only in the
    backward pass. See also :ref:`finding a NaN by hand <errors-nan-loss>`.
    """

    kind = "non-finite"
    group = Group.NAN
    standing = Standing(10, {"skipped-step", "zero", *UNMOVED})
    certain_after = 1
    has_line = True
    example = """
         x[5, 3] = float("nan")
        +x = x.nan_to_num()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        first = first_fault(case)
        update = first_bad_update(case)
        if update and (first is None or update.number < first.number):
            yield in_update(case, update, bad_rows(update, "update"))
        elif first is not None:
            yield locate(case, first)
            if case.ruin and has_recovered(case, first, case.ruin):
                yield locate(case, case.ruin)


def has_recovered(case: Case, first: Step, ruin: Step) -> bool:
    """A loss may be NaN while its gradients are finite, and training then goes on."""
    return any(first.number < step.number < ruin.number for step in case.sound)


def locate(case: Case, step: Step) -> Claim:
    if step.table is None:
        claim = unrecorded(step)
    elif (event := step.event(BadOutput)) and event.weights:
        claim = bad_weights(case, step, event.names[0])
        claim.step = step.number
        return claim
    elif event:
        claim = in_forward(case, step, event)
    elif is_bad(step.loss):
        claim = in_loss(case, step)
    else:
        claim = in_backward(case, step)
    claim.step = step.number
    if step.scale and (skips := sum(bool(each.skipped) for each in case.broken)):
        claim.seen += (
            f" GradScaler skipped {skips:,} of {count(len(case.steps), 'step')}, but no "
            "loss scale can cure this."
        )
    # Only its skips speak against a scaler, and a smaller scale may yet get through.
    claim.may_pass = bool(step.scale) and not is_bad(step.loss)
    if rows := standing_out(step):
        add_rows(claim, rows)
    if maker := maker_of(case, step):
        made = "gradient of" if maker.in_backward else "result of"
        claim.seen += f" The first bad value is the {made} {maker.operation}."
        claim.line = maker.line
    return claim


def unrecorded(step: Step) -> Claim:
    what = "loss" if is_bad(step.loss) else "gradient"
    return Claim(
        f"The {what} is NaN or infinite at step {step.number}. The layers were not "
        "measured at that step, so the place cannot be told.",
        "Run again with every=1 to find it.",
        standing=OVERFLOW,
    )


def in_forward(case: Case, step: Step, event: BadOutput) -> Claim:
    layer, *before = event.names
    at = f"At step {step.number},"
    if event.data:
        return Claim(
            f"{at} the input of {quoted(layer)} holds NaN or infinity before any weight "
            "has touched it. So it comes from the data, or from the code that prepares it.",
            "Check that batch with torch.isfinite. Look for missing values, a log of 0, "
            "or a constant column divided by its standard deviation.",
            [layer],
        )
    failure = failure_of(case, step)
    is_half = event.dtype == "float16"
    if event.input:
        place = f"between {quoted(before[0])} and" if before else "before"
        seen = f"{at} NaN or infinity is born in the forward pass, in the code {place} "
        seen += f"{quoted(layer)}."
        names = [*before, layer]
    else:
        seen = f"{at} NaN or infinity is born in the forward pass: the output of "
        seen += f"{quoted(layer)} is the first to hold it."
        names = [layer]
    largest = largest_activation(step)
    if failure in FAILURES and largest < limit.NEAR_OVERFLOW:
        return Claim(seen, FAILURES[failure], names, standing=standing(case, step))
    if is_half:
        advice = (
            f"It is float16, which overflows above {FLOAT16_MAX:,}. Use bfloat16, or run "
            "that part of the model in float32."
        )
    elif largest >= limit.NEAR_OVERFLOW:
        advice = f"The activations before it reach {size(largest)}, and then overflow. "
        is_first = step.number == case.steps[0].number
        advice += "Try smaller initial weights." if is_first else TRY_A_LOWER_RATE
        return Claim(seen, advice, names, standing=OVERFLOW)
    elif "MultiheadAttention" in case.facts.classes(layer):
        advice = "Check for a mask that hides a whole row, whose softmax is 0 / 0."
    elif maker_of(case, step):
        advice = PRINT_ARGUMENTS
    else:
        advice = (
            "The usual causes are a division by 0, a log or root of a negative number, and "
            "a mask that hides a whole row. Check each result there with torch.isfinite."
        )
    return Claim(seen, advice, names, standing=standing(case, step))


def standing(case: Case, step: Step) -> Standing:
    """Whether the numbers had grown on the way, so that another fault may explain it."""
    norms = [s.norm for s in case.sound if s.number < step.number and s.norm]
    has_grown = (
        bool(norms) and max(norms[-limit.RECENT_STEPS :]) > limit.GROWN * norms[0]
    )
    is_large = largest_activation(step) > FLOAT16_MAX / 100
    return OVERFLOW if has_grown or is_large else NonFinite.standing


def largest_activation(step: Step) -> float:
    values = table_of(step).values("activation")
    return float(values[np.isfinite(values)].max(initial=0))


def bad_weights(case: Case, step: Step, layer: str) -> Claim:
    own = [name for name, p in case.facts.parameters.items() if p.owner == layer]
    keys = [Key("parameter", name) for name in own or [layer]]
    at_start = case.matrix("weight_norm", keys, case.history.recorded[:1])
    if step.number == case.steps[0].number or np.isinf(at_start).any():
        return Claim(
            f"The weights of {quoted(layer)} hold NaN or infinity before the first update.",
            "Check the checkpoint that you loaded, and that every parameter made with "
            "torch.empty is then initialized.",
            [layer],
        )
    if (change := step.event(ChangedBetweenUpdates)) and is_bad(change.change):
        return Claim(
            f"The last update left the weights of {quoted(layer)} finite, but at step "
            f"{step.number} they hold NaN or infinity.",
            "Look at the code that writes to them between two steps, such as a load, an "
            "average or a normalization.",
            [layer],
        )
    before = [each for each in case.steps if each.number < step.number][-1]
    if is_bad(before.norm_at_update):
        return in_update(case, before, keys)
    return Claim(
        f"At step {step.number}, the weights of {quoted(layer)} hold NaN or infinity. No "
        "update was seen to put it there, but only a sample of them is followed.",
        "Check them with torch.isfinite before training, and after each update. A row of an "
        "embedding may be bad from the start, and show only when it is first used.",
        [layer],
        standing=standing(case, step),
    )


def in_update(case: Case, step: Step, keys: list[Key]) -> Claim:
    names = [key.name for key in keys]
    if is_bad(step.norm_at_update):
        return Claim(
            f"At step {step.number} backward() leaves finite gradients, but those that the "
            f"optimizer is given hold NaN or infinity, in {listed(case.owners(names))}.",
            "Look at the code that changes .grad between backward() and optimizer.step(), "
            "as for a division by a norm that can be 0.",
            case.owners(names),
            step.number,
        )
    seen = (
        f"At step {step.number} the gradients are finite, but the update puts NaN or "
        f"infinity into the weights of {listed(case.owners(names))}."
    )
    line = order.line_of(case.calls_at(step), Action.UPDATE)
    dtypes = {p.dtype for name, p in case.facts.parameters.items() if name in names}
    is_adaptive = any(by not in ("SGD", "by hand") for by in step.updated_by or [])
    if "float16" in dtypes and is_adaptive:
        advice = (
            "They are float16, in which the optimizer's epsilon of 1e-8 is 0, so it "
            "divides by 0. Keep the weights in float32, and use autocast."
        )
        return Claim(seen, advice, case.owners(names), step.number, line=line)
    advice = (
        "The step overflows, or the optimizer divides by 0. Check its rate and epsilon."
    )
    return Claim(
        seen, advice, case.owners(names), step.number, line=line, standing=OVERFLOW
    )


def in_loss(case: Case, step: Step) -> Claim:
    failure = failure_of(case, step)
    outputs = outputs_with_norm(step)
    last = [key.name for key in outputs[-1:]]
    value = "NaN" if math.isnan(step.loss or 0) else "infinite"
    seen = (
        f"At step {step.number} the loss is {value}, though every layer's output is sound. "
        "So it is born in the loss"
    )
    seen += f", after {quoted(last[0])}." if last else "."
    if step.norm == 0:
        seen += " Every gradient is exactly 0."
    if failure in FAILURES:
        advice = FAILURES[failure]
    elif largest_activation(step) >= limit.NEAR_OVERFLOW:
        advice = f"The outputs are so large that the loss overflows. {TRY_A_LOWER_RATE}"
    elif maker_of(case, step):
        advice = PRINT_ARGUMENTS
    elif not is_bad(step.norm):
        advice = (
            "The gradients are finite, which points to a mean over nothing, or to a log "
            "of a negative number. Look at that batch's labels first: all of them may be "
            "ignored or masked."
        )
    else:
        advice = (
            "Check that batch's targets with torch.isfinite. If they are sound, look in "
            "the loss for a log of 0, a division by 0, or a sum too large for float16."
        )
    if case.reaches_beyond and failure not in FAILURES:
        advice += " If the loss runs through another model, look at that one first."
    is_own_cause = failure in ("target", "ignored", "masked", "empty", "ctc")
    its_standing = None if is_own_cause else standing(case, step)
    return Claim(seen, advice, last, standing=its_standing)


def in_backward(case: Case, step: Step) -> Claim:
    bad = bad_rows(step)
    outputs = outputs_with_norm(step)
    # Backward runs from the last row to the first, so the last bad one came first.
    spoiled = outputs_among(bad)
    later = outputs[outputs.index(spoiled[-1]) + 1 :] if spoiled else []
    bad_parameters = [key.name for key in bad if key.kind == "parameter"]
    if not spoiled:
        names = case.owners(bad_parameters)
        place = f"in the parameters of {listed(names)}, and reaches no layer's output"
    elif not later:
        names = [spoiled[-1].name]
        if not case.is_watched:
            return somewhere_earlier(step, names[0])
        place = f"in the loss, before it gets back to {quoted(names[0])}"
    elif later[0].name in case.owners(bad_parameters):
        names = [later[0].name]
        place = f"inside {quoted(names[0])}"
    else:
        names = [spoiled[-1].name, later[0].name]
        place = f"between the output of {quoted(names[0])} and that of "
        place += quoted(names[1])
    seen = (
        f"At step {step.number}, NaN or infinity is born in the backward pass, {place}."
    )
    if step.loss is not None:
        seen += " The loss itself is finite."
    advice = backward_advice(case, step, [key.name for key in spoiled[-1:]])
    if not case.is_watched:
        return Claim(seen, advice, names, standing=OVERFLOW)
    return Claim(seen, advice, names, standing=standing(case, step))


def backward_advice(case: Case, step: Step, layers: list[str]) -> str:
    operations = [word for layer in layers for word in case.operations_after(layer)]
    if maker_of(case, step):
        advice = (
            "Its slope is infinite or undefined at a value that it is given. Keep its "
            "argument away from there, with an epsilon or a clamp."
        )
    else:
        advice = (
            "Run that step under torch.autograd.detect_anomaly(), which stops at the "
            "operation, or at one just before it in your code."
        )
        if steep := [word for word in operations if word in STEEP]:
            advice = f"That code uses {joined(steep, 'and')}, whose slope can be infinite. {advice}"
    if "where" in operations:
        advice += " torch.where does not shield the branch that it leaves out."
    return advice


def somewhere_earlier(step: Step, last_layer: str) -> Claim:
    advice = (
        "It may come from the data, a layer's forward pass, the loss, or the update "
        "before. A Recorder does not see those: run again under gradprobe.watch(model), "
        "which tells them apart."
    )
    if not step.scale:
        advice += " If you use a GradScaler, a few such steps are normal."
    return Claim(
        f"At step {step.number}, the gradient is NaN or infinite already at the last "
        f"layer, {quoted(last_layer)}.",
        advice,
        [last_layer],
        standing=OVERFLOW,
    )


class SkippedStep(Rule):
    """Always a note. A ``GradScaler`` skipped updates because scaled gradients overflowed.
    That is :ref:`how it finds its scale <precision-scaler>`. If the loss itself is NaN, or
    halving the scale changes nothing, you get `non-finite`_ instead.

    It also counts the times that your own loop clears such gradients, and goes on.
    """

    kind = "skipped-step"
    group = Group.NAN
    standing = Standing(90, harm=Harm.WRECK)
    example = """
        -scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        +scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)

         def train_step(step):
             optimizer.zero_grad()
             with torch.autocast("cpu", torch.float16):
                 loss = loss_at(step)
             scaler.scale(loss).backward()
             scaler.step(optimizer)
             scaler.update()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        if cleared := case.facts.non_finite_cleared:
            yield Claim(
                f"The loop cleared NaN or infinite gradients {count(cleared, 'time')}, with "
                "no update.",
                "The weights are safe, but BatchNorm's statistics may not be. To find the "
                "cause, run once without that guard.",
                is_problem=False,
            )
        if not case.broken or first_fault(case) or first_bad_update(case):
            return
        recorded = [step for step in case.broken if step.table is not None]
        bad = bad_rows(recorded[-1]) if recorded else []
        names = [case.owner(key.name) for key in (outputs_among(bad) or bad)[-1:]]
        seen = f"GradScaler skipped {len(case.broken):,} of {count(len(case.steps), 'step')}"
        seen += f", last for an overflow at {quoted(names[0])}." if names else "."
        if case.sound or case.is_watched:
            advice = (
                "A few are normal, while it searches for the largest scale that fits."
            )
        else:
            advice = (
                "A few are normal at the start, but so far none has gone through. If that "
                "lasts, the loss itself may be NaN: gradprobe.watch(model) tells."
            )
        yield Claim(seen, advice, names, case.broken[0].number, False)
