"""Does the backward pass give the slope that finite differences measure?"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...data import Finding
from ...data.phrases import listed
from .harness.float64 import widen
from .harness.isolation import IsolatedCall, custom_function_names
from .harness.probe import UNREPEATABLE
from .harness.slopes import Slopes, Verdict, compare_slopes
from .harness.subject import Subject
from .harness.wording import IN_LIBRARY, CannotTell, described, finding, is_in_library
from .harness.wrapping import around_forwards

QUESTION = "whether backward agrees with finite differences"
ON_PURPOSE = "A straight-through estimator or a stop-gradient does this on purpose."
HIDDEN_IN_LOSS = (
    "Part of the loss is hidden from autograd. A detached target is, on purpose. "
    "Otherwise look for detach(), .data or .item()."
)
STAGED = (
    "the step reads .grad between its backward passes, so their losses do not add up "
    "to one function. No layer is wrong by itself, but the loss was not tested"
)
NOT_FINITE = "Look for a sqrt, log, norm or division at zero, even behind torch.where."


def run(subject: Subject) -> list[Finding]:
    if subject.is_staged:
        if findings := faults_in_layers(subject):
            return findings
        raise CannotTell(STAGED)
    subject.state.restore()
    weights = subject.trainable()
    values = [widen(weight.detach()) for weight in weights.values()]
    functions: list[str] = []

    def loss_at(point: list[Tensor], backward: bool) -> float:
        passes = subject.run(backward=backward, float64=dict(zip(weights, point)))
        if backward:
            functions[:] = custom_function_names(passes.roots)
        return passes.loss

    slopes = compare_slopes(loss_at, values)
    if slopes.verdict is Verdict.AGREE:
        return []
    if slopes.verdict is Verdict.UNSURE:
        first, second = [subject.run(float64={}).loss for _ in range(2)]
        if abs(first - second) > 1e-9 * abs(first):
            raise CannotTell(UNREPEATABLE)

    if findings := faults_in_layers(subject):
        return findings
    if slopes.verdict is Verdict.UNSURE:
        raise CannotTell(
            "the measured slope changes with the size of the step. The loss may jump, "
            "or part of it may not run in float64"
        )
    seen = f"{slopes}. No layer shows this alone, so look at the loss."
    if slopes.verdict is Verdict.NOT_FINITE:
        return [finding("wrong-backward", "problem", [], seen, NOT_FINITE)]
    if functions:
        advice = f"Test {listed(functions)} with torch.autograd.gradcheck."
        return [finding("wrong-backward", "problem", [], seen, advice, ON_PURPOSE)]
    return [finding("wrong-backward", "note", [], seen, HIDDEN_IN_LOSS)]


def faults_in_layers(subject: Subject) -> list[Finding]:
    search = Search(subject)
    subject.run(around_forwards(subject.model, search.around), float64={})
    return merged(search.findings)


class Search:
    """Tests each module as it is first called, but none inside one that has passed."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.settled: set[nn.Module] = set()
        #: For each faulty module with no faulty one inside it, with the module's class.
        self.findings: list[tuple[type, Finding]] = []
        self.is_testing = False

    def around(
        self, name: str, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> Any:
        if self.is_testing or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        module = self.subject.model.get_submodule(name)
        if module in self.settled:
            return forward(*args, **kwargs)
        self.settled.add(module)
        slopes = None
        with self.testing():
            call = IsolatedCall(self.subject, module, (args, kwargs))
            slopes = call.compare()
        if slopes and slopes.verdict is Verdict.AGREE and not call.skips_loss:
            self.settled.update(module.modules())
        found_before = len(self.findings)
        output = forward(*args, **kwargs)
        if slopes and slopes.is_faulty and len(self.findings) == found_before:
            with self.testing():
                self.findings.append((type(module), explain(name, call, slopes)))
        return output

    @contextmanager
    def testing(self) -> Iterator[None]:
        """A module that cannot be run alone leaves the blame with the one around it."""
        self.is_testing = True
        with suppress(Exception):
            yield
        self.is_testing = False


def explain(name: str, call: IsolatedCall, slopes: Slopes) -> Finding:
    seen = f"Backward is not the derivative of {described(call.subject.model, name)}."
    if slopes.verdict is Verdict.NOT_FINITE:
        return finding(
            "wrong-backward", "problem", [name], seen, f"{slopes}.", NOT_FINITE
        )
    operations = call.operations()
    stops = operations.stops
    severity = "note"
    site = None
    if operations.staircase or call.has_flat_direction():
        site = operations.staircase
        step = site or "a step function"
        cause = (
            f"It sends a gradient through {step}, whose true slope is zero. A "
            "straight-through estimator does this on purpose."
        )
    elif call.reverses:
        cause = (
            f"{listed(call.functions)} turns the gradient around. A gradient reversal "
            "layer does this on purpose. Otherwise a sign is wrong."
        )
    elif call.functions:
        severity = "problem"
        cause = (
            f"Test {listed(call.functions)} with torch.autograd.gradcheck. {ON_PURPOSE}"
        )
    elif call.returns_loss:
        cause = HIDDEN_IN_LOSS
    elif stops and all(is_in_library(stop.line) for stop in stops):
        site = stops[0]
        cause = f"It has a stop-gradient at {site}. {IN_LIBRARY}"
    elif stops:
        severity = "problem"
        site = stops[0]
        cause = f"Look for {' and '.join(map(str, stops))}. {ON_PURPOSE}"
    elif call.refines_itself():
        cause = (
            "It updates an estimate outside autograd at each call, as spectral "
            "normalization does on purpose."
        )
    else:
        severity = "problem"
        site = operations.exit
        culprit = site or "no_grad, or a hook that changes a gradient"
        cause = f"Look for {culprit}. {ON_PURPOSE}"
    line = site.line if site else None
    seen += f" {slopes}."
    return finding("wrong-backward", severity, [name], seen, cause, line=line)


def merged(findings: list[tuple[type, Finding]]) -> list[Finding]:
    """One finding for each class, since its fault is in every block that uses it."""
    groups: dict[tuple[type, str], list[Finding]] = {}
    for kind, each in findings:
        groups.setdefault((kind, each.severity), []).append(each)
    return [
        dataclasses.replace(group[0], names=[each.names[0] for each in group])
        for group in groups.values()
    ]
