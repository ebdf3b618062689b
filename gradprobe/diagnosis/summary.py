"""What to say of a run in which nothing was found."""

from statistics import fmean, median, stdev

from ..data import History, Step, require_steps
from ..data.phrases import count, joined, listed, size
from . import thresholds as limit
from .case import Case


def overview(history: History) -> str:
    """What was looked at, and the run's main numbers, as a few sentences."""
    require_steps(history)
    case = Case(history)
    sentences = [scope(case)]
    for layers, turn in case.turns.items():
        steps = turn.sound
        if layers:
            sentences.append(f"{count(len(steps), 'step')} trained {listed(layers)}.")
        sentences.append(course_of_loss(steps, should_fall=not case.takes_turns))
        sentences += [typical_norm(steps), clipping(steps)]
    if len(case.steps) < limit.FIRST_STEPS:
        sentences.append(
            "That is too few steps to judge the loop, the updates or the loss's course. "
            f"Record {limit.FIRST_STEPS} or more."
        )
    return " ".join(filter(None, sentences))


def scope(case: Case) -> str:
    steps = count(len(case.steps), "step")
    measured = len(case.history.recorded)
    if measured < len(case.steps):
        steps = f"{measured:,} of {steps}"
    kinds = [kind for kind, _ in case.seen]
    looked_at = [
        f"the gradients of {count(kinds.count('output'), 'layer')} and "
        f"{count(kinds.count('parameter'), 'parameter')} in {steps}"
    ]
    if case.outlines and case.is_watched:
        looked_at.append("the loss's graph")
    if any(step.updated_by for step in case.steps):
        looked_at.append("the updates")
    sentence = f"Looked at {joined(looked_at, 'and')}."
    if not case.is_watched:
        sentence += " A Recorder does not see the loss: gradprobe.watch(model) does."
    return sentence


def course_of_loss(steps: list[Step], should_fall: bool) -> str:
    """Where two players take turns, one's loss rises as the other learns."""
    losses = [step.loss for step in steps if step.loss is not None]
    if len(losses) < 2:
        return f"The loss was {size(losses[0])}." if losses else ""
    sentence = f"The loss was {size(losses[0])} at first and {size(losses[-1])} at last"
    quarter = len(losses) // 4
    if quarter < 2:
        return (
            f"{sentence}, which is higher."
            if losses[-1] > losses[0]
            else f"{sentence}."
        )
    start, end = losses[:quarter], losses[-quarter:]
    change = fmean(end) - fmean(start)
    # Twice the standard error, so that the noise of batches is not called a trend.
    noise = 2 * ((stdev(start) ** 2 + stdev(end) ** 2) / quarter) ** 0.5
    if abs(change) <= noise:
        return f"{sentence}, with no clear trend from the first quarter to the last."
    means = f"from a mean of {size(fmean(start))} in the first quarter to "
    means += f"{size(fmean(end))} in the last"
    if change < 0:
        return f"{sentence}. It fell {means}."
    warning = ", so the run may not be healthy" if should_fall else ""
    return f"{sentence}. It rose {means}{warning}."


def typical_norm(steps: list[Step]) -> str:
    norms = [step.norm for step in steps if step.norm is not None]
    typically = "typically " if len(norms) > 1 else ""
    return f"The gradient's norm was {typically}{size(median(norms))}." if norms else ""


def clipping(steps: list[Step]) -> str:
    known = [step for step in steps if step.norm is not None]
    limits = [step.clip_limit for step in known if step.clip_limit is not None]
    if not limits:
        return "No clipping of it was recorded." if known else ""
    clipped = sum(map(is_clipped, known))
    return (
        f"It was clipped at {clipped:,} of {count(len(known), 'step')} "
        f"({clipped / len(known):.0%}), with a limit of {limits[-1]:g}."
    )


def is_clipped(step: Step) -> bool:
    if step.clipped is not None:
        return step.clipped
    return step.clip_limit is not None and (step.norm or 0) > step.clip_limit
