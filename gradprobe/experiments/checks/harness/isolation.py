"""Tests one module's backward pass alone, on the inputs that it gets in the step."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ....inspection.containers import tensors_in
from ....inspection.graphs import nodes_behind
from ...state import preserved
from .operations import Operations
from .slopes import Line, Slopes, compare_slopes
from .subject import Subject, call_with, noise_like
from .wrapping import Mode

TORCHS_OWN = {"CheckpointFunctionBackward", "BackwardHookFunctionBackward"}


class IsolatedCall:
    """One call of a module, as a function of its inputs and weights."""

    def __init__(self, subject: Subject, module: nn.Module, arguments: Any) -> None:
        self.subject = subject
        self.module = module
        varied = [each for each in tensors_in(arguments) if each.requires_grad]
        self.inputs = [each.detach().clone() for each in varied]
        self.arguments = copied(arguments, varied, self.inputs)
        self.weights = {
            name: each for name, each in module.named_parameters() if each.requires_grad
        }
        self.values = [each.detach() for each in [*self.inputs, *self.weights.values()]]
        self.returns_loss = False
        #: Whether it returns a loss beside the outputs that are tested.
        self.skips_loss = False
        #: The custom autograd Functions in the last backward pass.
        self.functions: list[str] = []
        self.reverses = False

    def compare(self) -> Slopes:
        return compare_slopes(self.evaluate, self.values)

    def evaluate(self, values: list[Tensor], backward: bool) -> float:
        def run() -> float:
            total = self.project(self.call(values[: len(self.inputs)]))
            if backward:
                self.functions = custom_function_names([total])
                for node in custom_nodes([total]):
                    node.register_hook(self.note_reversal)
                self.subject.passes.backward_unseen(total)
            return total.item()

        weights = dict(zip(self.weights, values[len(self.inputs) :]))
        with preserved(self.module, generators=self.subject.generators):
            return call_with(self.module, weights, run)

    def call(self, inputs: list[Tensor]) -> Any:
        args, kwargs = copied(self.arguments, self.inputs, [x.clone() for x in inputs])
        return self.module(*args, **kwargs)

    def project(self, output: Any) -> Tensor:
        """A random mix of the outputs. A plain sum can be constant, as after a softmax."""
        outputs = [each for each in tensors_in(output) if each.requires_grad]
        activations = [each for each in outputs if each.numel() > 1]
        self.returns_loss = not activations
        self.skips_loss = 0 < len(activations) < len(outputs)
        generator = torch.Generator().manual_seed(len(outputs) + 100)
        terms = [
            (each.nan_to_num(0, 0, 0) * noise_like(each, generator)).real.sum()
            for each in activations or outputs
        ]
        return torch.stack(terms).sum()

    def note_reversal(self, sent: tuple, received: tuple) -> None:
        if sent[0] is not None and sent[0].shape == received[0].shape:
            alike = torch.cosine_similarity(sent[0].flatten(), received[0].flatten(), 0)
            self.reverses |= bool(alike < -1 + 1e-9)

    def has_flat_direction(self) -> bool:
        """Whether backward sends a gradient to a tensor that the output ignores."""
        for index in range(len(self.values)):

            def of_one(one: list[Tensor], backward: bool, index: int = index) -> float:
                values: list[Tensor] = [nn.Parameter(each) for each in self.values]
                values[index] = one[0]
                return self.evaluate(values, backward)

            line = Line(of_one, [self.values[index]], seed=0)
            if abs(line.measured_slope(1e-8)) < 1e-5 * line.scale:
                return True
        return False

    def refines_itself(self) -> bool:
        """Whether a second call gives another output, from the same random numbers."""
        inputs = [each.detach().requires_grad_() for each in self.inputs]
        with preserved(self.module, generators=self.subject.generators):
            results = []
            for _ in range(2):
                with preserved(generators=self.subject.generators):
                    results.append(self.project(self.call(inputs)).item())
        return results[0] != results[1]

    def operations(self) -> Operations:
        inputs = [each.detach().requires_grad_() for each in self.inputs]
        with preserved(self.module, generators=self.subject.generators):
            with Operations() as seen:
                output = self.call(inputs)
            seen.find_stops(tensors_in(output), self.module)
        return seen


def copied(arguments: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    """A module may write to its inputs, or add to a cache among them."""
    replacements = {id(before): after for before, after in zip(old, new)}
    with CopyingAnyTensor():
        return copy.deepcopy(arguments, replacements)


class CopyingAnyTensor(Mode):
    """``deepcopy`` refuses a tensor that is no leaf."""

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return function(*args, **kwargs)


def custom_nodes(roots: list[Tensor]) -> list[Any]:
    return [
        node
        for node in nodes_behind(roots)
        if isinstance(node, BackwardCFunction) and type(node).__name__ not in TORCHS_OWN
    ]


def custom_function_names(roots: list[Tensor]) -> list[str]:
    names = [type(node).__name__ for node in custom_nodes(roots)]
    return [name.removesuffix("Backward") for name in names]
