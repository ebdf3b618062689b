"""Finds what goes into the model and what comes out, and can change what goes in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ....inspection.containers import map_tensors, tensors_in
from ....inspection.formats import is_dense
from .subject import Subject
from .wording import CannotTell
from .wrapping import Mode, StopStep, around_forwards

Change = Callable[[list[Tensor]], list[Tensor]]
LOSSES = (
    F.cross_entropy,
    F.nll_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)


class Call(Mode):
    """The step's first call of the model with gradients on.

    If the step calls only parts of the model, the inputs are those of the first part.
    Then, or if the model returns just a loss, the outputs are those of the last layer.
    """

    def __init__(
        self, subject: Subject, change: Change = list, stop_at_loss: bool = True
    ) -> None:
        super().__init__()
        self.subject = subject
        self.change = change
        self.stop_at_loss = stop_at_loss
        #: The main input comes first.
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        #: What the step hands to a classification loss, if it is the output reworked.
        self.scores: Tensor | None = None
        #: What embeddings looked up.
        self.looked_up: list[Tensor] = []
        self.has_returned = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with around_forwards(self.subject.model, self.around), self:
            yield

    def require_tensors(self) -> None:
        if not self.inputs:
            raise CannotTell("the step hands the model no tensor with a batch axis")
        if not self.outputs:
            raise CannotTell("the model has no output for each example")

    def around(
        self, name: str, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> Any:
        if not self.inputs and not self.has_returned and torch.is_grad_enabled():
            args, kwargs = self.begin(name, (args, kwargs))
        output = forward(*args, **kwargs)
        if self.inputs and not self.has_returned:
            self.outputs = outputs_in(output) or self.outputs
            self.has_returned = name == ""
        return output

    def begin(self, name: str, arguments: tuple[tuple, dict]) -> tuple[tuple, dict]:
        arguments = with_own_ids(arguments)
        found = [each for each in batches_in(arguments) if each.ndim]
        found.sort(key=lambda each: (not is_dense(each), each.ndim < 2))
        # A part may be handed positions, which are no batch.
        if not found or (name and found[0].ndim < 2):
            return arguments
        self.inputs = found
        changed = dict(zip(found, self.change(found)))
        return map_tensors(arguments, lambda tensor: changed.get(tensor, tensor))

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if function is F.embedding and self.inputs and not self.has_returned:
            self.looked_up.append(args[0])
        if function in LOSSES and self.has_returned and self.stop_at_loss:
            if self.outputs and args[0].numel() == self.outputs[0].numel():
                self.scores = args[0]
            raise StopStep
        return function(*args, **kwargs)


def with_own_ids(arguments: Any) -> Any:
    """One tensor of ids may be both the input and the labels, which change separately."""
    seen: set[Tensor] = set()

    def own(tensor: Tensor) -> Tensor:
        if tensor in seen and not tensor.is_floating_point():
            return tensor.clone()
        seen.add(tensor)
        return tensor

    return map_tensors(arguments, own)


def batches_in(value: Any) -> list[Tensor]:
    """The rows of a packed sequence are not examples."""
    return tensors_in(value, skipped=PackedSequence)


def outputs_in(output: Any) -> list[Tensor]:
    """The main output, then any others that are more than a list of statistics."""
    found = [
        each
        for each in batches_in(output)
        if each.is_floating_point()
        and each.numel() > 1
        and is_dense(each)
        and not isinstance(each, nn.Parameter)
    ]
    others = [each for each in found[1:] if each.ndim > 1 and each.requires_grad]
    return found[:1] + others
