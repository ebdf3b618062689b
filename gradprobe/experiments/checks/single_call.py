"""The checks that need only one call of the model, and not the step around it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...data import Finding
from ...inspection.containers import map_tensors, tensors_in
from . import future, targets
from .harness.calls import outputs_in
from .harness.subject import noise_like, under_test
from .suite import EXPERIMENTS, attempt, run_experiments


@dataclass
class CheckedCall:
    findings: list[Finding]
    #: Judges the targets, once the real backward pass has the output's gradient.
    judge_targets: Callable[[Tensor], list[Finding]] | None = None

    def await_targets(
        self, output: object, report: Callable[[list[Finding]], None]
    ) -> None:
        """Report on the targets during the first backward pass through this output."""
        scores = outputs_in(output)
        judge = self.judge_targets
        if judge is None or not scores or not scores[0].requires_grad:
            return

        def read(gradient: Tensor) -> None:
            handle.remove()
            report(attempt(targets, lambda: judge(gradient)))

        handle = scores[0].register_hook(read)


def check_call(
    model: nn.Module, args: tuple, kwargs: dict, causal: bool
) -> CheckedCall:
    """A random mix of the outputs stands in for the loss, which is not known yet."""
    returns_scores = False

    def step(model: nn.Module) -> None:
        nonlocal returns_scores
        own_args, own_kwargs = map_tensors((args, kwargs), detached_copy)
        output = model(*own_args, **own_kwargs)
        returns_scores = bool(outputs_in(output))
        random_mix(output).backward()

    with under_test(model, step) as subject:
        if not causal:
            return CheckedCall(run_experiments(subject, EXPERIMENTS))
        if not returns_scores:  # the loss is the model's own
            return CheckedCall(
                run_experiments(subject, [*EXPERIMENTS, future, targets])
            )
        checked = CheckedCall(run_experiments(subject, [*EXPERIMENTS, future]))

        def prepare_for_targets() -> list[Finding]:
            checked.judge_targets = targets.judge_later(subject)
            return []

        checked.findings += attempt(targets, prepare_for_targets)
        return checked


def detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def random_mix(output: object) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    terms = [
        (each.nan_to_num(torch.nan, 0, 0) * noise_like(each, generator)).mean()
        for each in tensors_in(output)
        if each.requires_grad
    ]
    if not terms:
        raise ValueError("the model returns no tensor that needs a gradient")
    return sum(terms[1:], terms[0])
