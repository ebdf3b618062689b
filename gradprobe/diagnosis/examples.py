"""The rows of the batch that made a step unusual."""

from ..data import Step
from ..data.evidence.examples import Examples, Sign
from ..data.phrases import shortened
from .rule import Claim

WHAT = {
    Sign.NON_FINITE_INPUT: "NaN or infinity is in the input of",
    Sign.NON_FINITE_GRADIENT: "The gradient at the model's output is not finite for",
    Sign.LARGE_GRADIENT: "Most of the gradient at the model's output comes from",
    Sign.LARGE_INPUT: "The input is far larger than the rest in",
}


def looks_at(step: Step) -> list[Examples]:
    return [event for event in step.events if isinstance(event, Examples)]


def standing_out(step: Step) -> Examples | None:
    """Of several micro-batches or ranks, the one whose rows have the largest share."""
    with_rows = [event for event in looks_at(step) if event.rows]
    return max(with_rows, key=lambda event: event.share or 0, default=None)


def rows_of(event: Examples) -> str:
    rows = shortened(list(map(str, event.rows)))
    text = f"row{'s' if len(event.rows) > 1 else ''} {rows}"
    if event.micro_batch is not None:
        text += f" of micro-batch {event.micro_batch}"
    else:
        text += f" of the batch of {event.batch_size}"
    return text if event.rank is None else f"{text} on rank {event.rank}"


def add_rows(claim: Claim, event: Examples) -> None:
    claim.seen += f" {WHAT[event.sign]} {rows_of(event)}, counting from 0."
    claim.examples = event.rows
    claim.micro_batch = event.micro_batch
