"""``check`` itself: which experiments run, and what is said of one that cannot."""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from torch import nn

from ...data import Finding
from ...data.phrases import error_in_words
from . import backward, future, mixing, randomness, strays, targets, unreached
from .harness.subject import Subject, under_test
from .harness.wording import CannotTell, finding

#: Each has a ``QUESTION``, and a ``run`` that takes the subject and returns findings.
EXPERIMENTS = (strays, unreached, mixing, randomness, backward)
CAUSAL_EXPERIMENTS = (future, targets)


def check(
    model: nn.Module,
    step: Callable[[Any], object],
    causal: bool = False,
    *,
    batch_dim: int | None = None,
) -> list[Finding]:
    """Run experiments on one batch, for faults that train happily.

    Weights, gradients, buffers and the random state are left as they were.

    :param model: any module, in the mode in which it will train.
    :param step: takes the model, and runs forward and backward on a fixed batch of two
        or more examples. It makes no update. It is called many times.
    :param causal: whether the model should predict the next position from earlier ones.
    :param batch_dim: the axis of the model's input that holds the examples. By default
        the first, unless the output or the targets show that time comes first.
    :returns: the findings, problems first. An experiment that could not run gives a
        note of the kind ``"not-checked"``, so an empty list means that all passed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if isinstance(step, nn.Module) or not callable(step):
        raise TypeError(
            "step must be a function that takes the model and calls backward(), "
            f"not {type(step).__name__}"
        )
    if batch_dim is not None and type(batch_dim) is not int:
        raise TypeError(f"batch_dim must be a whole number, not {batch_dim!r}")
    with under_test(model, step, batch_dim) as subject:
        experiments = EXPERIMENTS + (CAUSAL_EXPERIMENTS if causal else ())
        return run_experiments(subject, experiments)


def run_experiments(
    subject: Subject, experiments: Iterable[ModuleType]
) -> list[Finding]:
    if not subject.loss_is_finite:
        message = (
            f"The loss is {subject.first_loss}, so no experiment can run. "
            "gradprobe.watch finds where such a value is born."
        )
        return [finding("non-finite", "problem", [], message)]
    findings: list[Finding] = []
    for experiment in experiments:
        # A layer that is made anew is random too, which is no second fault.
        if experiment is randomness and strays.made_anew(subject):
            findings.append(not_checked(experiment, "new weights are random anyway"))
            continue
        findings += attempt(experiment, functools.partial(experiment.run, subject))
    return sorted(findings, key=lambda each: each.severity != "problem")


def attempt(experiment: ModuleType, run: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return run()
    except CannotTell as reason:
        return [not_checked(experiment, str(reason))]
    except Exception as error:
        return [not_checked(experiment, f"it raised {error_in_words(error)}")]


def not_checked(experiment: ModuleType, reason: str) -> Finding:
    message = f"Could not test {experiment.QUESTION}: {reason.rstrip('.')}."
    return finding("not-checked", "note", [], message)
