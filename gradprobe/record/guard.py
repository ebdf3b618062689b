"""Stands between gradprobe's code and the user's run.

Every hook and wrapper calls our code through a ``Guard``. If that code fails, the guard
switches its one measurement off and says so, and training goes on.
"""

import os
import warnings
import weakref
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ..data.phrases import error_in_words

#: With ``GRADPROBE_STRICT=1`` a fault is raised instead, so that tests see our bugs.
STRICT_VARIABLE = "GRADPROBE_STRICT"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

every_guard: "weakref.WeakSet[Guard]" = weakref.WeakSet()


def is_strict() -> bool:
    return os.environ.get(STRICT_VARIABLE) == "1"


def warn(message: str) -> None:
    """Where warnings are set to be errors, this one is shown, since a run must go on."""
    try:
        # With no line of ours to quote, and shown again if a later run repeats it.
        warnings.warn_explicit(message, UserWarning, "gradprobe", 0)
    except UserWarning as warning:
        if is_strict():
            raise
        warnings.showwarning(warning, UserWarning, "gradprobe", 0)


class Refusal(TypeError):
    """The set-up is not supported. This is raised to the user, before the first update."""


class Guard:
    """``on_switch_off`` is given the measurement's name, and the reason."""

    def __init__(
        self, measurement: str, on_switch_off: Callable[[str, str], object]
    ) -> None:
        self.measurement = measurement
        self.on_switch_off = on_switch_off
        self.is_on = True
        self.is_in_forked_child = False
        every_guard.add(self)

    def __call__(
        self, function: Callable[..., Result], /, *args: object
    ) -> Result | None:
        """The function's result, or None if the measurement is off or has just failed."""
        if not self.is_on:
            return None
        try:
            return function(*args)
        except Refusal:
            raise
        except Exception as error:
            if is_strict():
                raise
            reason = error_in_words(error)
        # By now the traceback is gone, with any tensors that it held.
        self.switch_off(reason)
        return None

    def switch_off(self, reason: str) -> None:
        if not self.is_on:
            return
        self.is_on = False
        self.on_switch_off(self.measurement, reason)
        warn(
            f"gradprobe has switched off {self.measurement}, and training goes on. "
            f"The cause: {reason}"
        )


class Guarded(Protocol):
    guard: Guard


Member = TypeVar("Member", bound=Guarded)


class Audience(Generic[Member]):
    """Calls a method on each member that overrides it, through that member's guard."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.overriders: dict[Callable, list[tuple[Member, Callable]]] = {}

    def tell(
        self,
        method: Callable[Concatenate[Member, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> dict[Member, Result]:
        """Returns each answer that is not None."""
        answers = {}
        for member, bound in self.overriders_of(method):
            answer = member.guard(bound, *args, **kwargs)
            if answer is not None:
                answers[member] = answer
        return answers

    def overriders_of(self, method: Callable) -> list[tuple[Member, Callable]]:
        if method not in self.overriders:
            self.overriders[method] = [
                (member, getattr(member, method.__name__))
                for member in self.members
                if getattr(type(member), method.__name__) is not method
            ]
        return self.overriders[method]


def silence_in_child() -> None:
    """A forked child has a copy of our hooks, and shares the parent's file."""
    for guard in every_guard:
        guard.is_on = False
        guard.is_in_forked_child = True


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=silence_in_child)
