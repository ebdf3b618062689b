"""``run --check``: checks the script's model on its first batch, before it trains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..data import Finding, printable
from ..data.phrases import count, error_in_words
from ..experiments.checks import check_call
from ..record import unwrap
from .candidates import Candidate, candidates


class FirstBatch:
    """Holds up the model's first call with gradients on, and checks it.

    Watching begins only ``then``, so that it sees none of the experiments. This wraps
    ``Module.__call__``, since a global hook is not given the keyword arguments.
    """

    def __init__(
        self,
        name: str | None,
        causal: bool,
        say: Callable[[str], None],
        then: Callable[[], None],
    ) -> None:
        self.name = name
        self.causal = causal
        self.say = say
        self.then = then
        self.findings: list[Finding] = []
        self.is_waiting = True
        self.passed_over: set[nn.Module] = set()
        self.original_call = original = nn.Module.__call__
        intercept = torch.compiler.disable(self.intercept)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # torch.compile keeps hold of this function after it has been removed.
            if self.is_waiting:
                return intercept(module, args, kwargs)
            return original(module, *args, **kwargs)

        nn.Module.__call__ = call  # type: ignore[method-assign]

    def stop_waiting(self) -> None:
        self.is_waiting = False
        self.passed_over = set()
        nn.Module.__call__ = self.original_call  # type: ignore[method-assign]

    def intercept(self, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        owner = self.owner_of(module)
        if owner is None:
            return self.original_call(module, *args, **kwargs)
        self.stop_waiting()
        model, _ = unwrap(module)
        self.say(f"checking {subject(owner, model)} on its first batch.")
        try:
            checked = check_call(model, args, kwargs, self.causal or generates(model))
        except Exception as error:  # the script's training must go on
            self.say(f"could not check it: {error_in_words(error)}")
            self.then()
            return self.original_call(module, *args, **kwargs)
        self.report(checked.findings)
        self.say(f"checked: {tally(checked.findings)}.")
        self.then()
        output = self.original_call(module, *args, **kwargs)
        checked.await_targets(output, self.report)
        return output

    def owner_of(self, module: nn.Module) -> Candidate | None:
        """The model to check, if this module is that or a part of it."""
        if module in self.passed_over or not torch.is_grad_enabled():
            return None
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return None
        found = candidates()
        if self.name is not None:
            wanted = [each for each in found if self.name in each.names]
        else:
            wanted = [each for each in found if each.is_optimized] or found
        for candidate in wanted:
            if module in set(candidate.module.modules()):
                return candidate
        self.passed_over.update(module.modules())
        return None

    def report(self, findings: list[Finding]) -> None:
        self.findings += findings
        for finding in findings:
            self.say(str(finding))


def generates(model: Any) -> bool:
    """Hugging Face's way to say that a model predicts the next token."""
    return hasattr(model, "can_generate") and model.can_generate()


def subject(owner: Candidate, called: nn.Module) -> str:
    whole, _ = unwrap(owner.module)
    for name, module in whole.named_modules():
        if name and module is called:
            return (
                f"only '{printable(name)}', the first part of {owner} that is called,"
            )
    return str(owner)


def tally(findings: list[Finding]) -> str:
    problems = sum(finding.severity == "problem" for finding in findings)
    return count(problems, "problem") if problems else "no problem"
