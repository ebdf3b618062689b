"""Phrases that the experiments share."""

from collections.abc import Iterable

from torch import nn

from ....data import Finding, SourceLine
from ....data.phrases import quoted

IN_LIBRARY = "That line is in an installed package, which most likely means it."


class CannotTell(Exception):
    """An experiment has no answer. The message says why."""


def finding(
    kind: str,
    severity: str,
    names: Iterable[str],
    *sentences: str,
    line: SourceLine | None = None,
) -> Finding:
    pointer = f'See "{kind}" in the reference on checking.'
    message = " ".join(filter(None, [*sentences, pointer]))
    return Finding(kind, severity, list(dict.fromkeys(names)), message, line=line)


def described(model: nn.Module, name: str) -> str:
    if not name:
        return "the model's own forward"
    return f"{quoted(name)} ({type(model.get_submodule(name)).__name__})"


def is_in_library(line: SourceLine | None) -> bool:
    return line is not None and line.in_library
