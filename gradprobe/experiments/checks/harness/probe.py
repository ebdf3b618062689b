"""Changes the model's inputs, and sees which of its outputs follow."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ....inspection.formats import is_inexact
from .calls import Call, Change
from .samples import Effect, Sample
from .subject import Subject
from .tracing import Key, Operation, Trace
from .wording import CannotTell

ENTRIES_KEPT = 2**18
UNREPEATABLE = (
    "two runs of the step gave different outputs from the same random state. "
    "Use one fixed batch, and empty any cache of the model's at the start of the step"
)
#: By an output's number, or by an operation's key.
Effects = dict[Hashable, Effect]
Setting = Callable[[], AbstractContextManager]
Result = TypeVar("Result")


class Probe:
    """A quick probe compares bit for bit. A careful one allows for rounding, and traces."""

    def __init__(
        self,
        subject: Subject,
        setting: Setting,
        careful: bool = False,
        float64: bool = False,
    ) -> None:
        self.subject = subject
        self.setting = setting
        self.is_careful = careful
        self.is_float64 = float64
        call, self.trace, self.baseline = self.run(list)
        self.inputs = [each.detach() for each in call.inputs]
        outputs = all_outputs(call)
        self.shapes = [each.shape for each in outputs]
        self.output_keys = [self.trace.producers.get(each) for each in outputs]

    def run(self, change: Change) -> tuple[Call, Trace, dict[Any, Sample]]:
        call = Call(self.subject, change)
        trace = Trace(self.subject.model)
        contexts = [self.setting(), call.watching()]
        if self.is_careful:
            contexts.append(trace.watching())
        self.subject.run(*contexts, float64={} if self.is_float64 else None)
        call.require_tensors()
        samples = [Sample(each, ENTRIES_KEPT) for each in all_outputs(call)]
        return call, trace, {**dict(enumerate(samples)), **trace.samples}

    def effects(self, change: Change) -> Effects:
        _, _, samples = self.run(change)
        effects = {
            key: before.effect(samples[key], ignore_rounding=self.is_careful)
            for key, before in self.baseline.items()
            if key in samples
        }
        return {key: each for key, each in effects.items() if each is not None}

    def require_repeatable(self) -> None:
        if self.is_careful and self.effects(list).get(0):
            raise CannotTell(UNREPEATABLE)

    def origin(
        self, output: int, is_faulty: Callable[[Key], bool | None]
    ) -> Operation | None:
        last = self.output_keys[output]
        return last and self.trace.operations[self.trace.origin(last, is_faulty)]


def all_outputs(call: Call) -> list[Tensor]:
    return call.outputs if call.scores is None else [*call.outputs, call.scores]


def confirmed(
    quick: Probe, experiment: Callable[[Probe], Result | None]
) -> Result | None:
    """Repeat an experiment that found something, where rounding cannot explain it."""
    if experiment(quick) is None:
        return None
    try:
        careful = Probe(quick.subject, quick.setting, careful=True, float64=True)
    except (RuntimeError, TypeError, ValueError, AssertionError):  # it has no float64
        careful = Probe(quick.subject, quick.setting, careful=True)
    return experiment(careful)


def altered(tensor: Tensor, axis: int, chosen: Tensor) -> Tensor:
    """Other values at the chosen indices, and none that the model would reject."""
    if is_inexact(tensor):
        generator = torch.Generator().manual_seed(0)
        shares = torch.rand(tensor.shape, generator=generator, device="cpu")
        # Smaller, with the same sign: a probability stays one, and padding stays zero.
        other = tensor * (0.1 + 0.8 * shares).to(tensor)
    else:
        other = tensor.roll(1, axis)
    shape = [-1 if each == axis else 1 for each in range(tensor.ndim)]
    return torch.where(chosen.to(tensor.device).view(shape), other, tensor)


def switch_off_dropout(model: nn.Module) -> None:
    """Where shapes follow the data, as in a mixture of experts, its masks would too."""
    kinds: Sequence[type] = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
    for module in model.modules():
        if type(module) in kinds:
            module.eval()
