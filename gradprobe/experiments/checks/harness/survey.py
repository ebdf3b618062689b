"""Notes what a step uses besides the model, and arranges for it to be put back."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ....data import SourceLine
from ....inspection.containers import tensors_in
from ....inspection.formats import is_dense
from ....inspection.functions import name_of
from ....inspection.source import users_line
from ...chance import RandomState
from ...state import preserved
from .wrapping import BACKWARDS, Mode


@dataclass
class Use:
    """Where a forward pass first used a parameter."""

    parameter: nn.Parameter
    module: str
    line: SourceLine | None


class Survey(Mode):
    def __init__(self, model: nn.Module, cleanup: ExitStack) -> None:
        super().__init__()
        self.cleanup = cleanup
        self.known_modules = set(model.modules())
        self.known_leaves: set[Tensor] = set(model.parameters())
        #: Modules outside the model, such as a teacher.
        self.other_modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.uses: dict[Tensor, Use] = {}
        #: What the step handed to the model or its parts, each with a copy.
        self.inputs: dict[Tensor, Tensor] = {}
        self.running: list[str] = []
        self.has_run_backward = False
        self.has_read_gradient = False
        #: Whether a backward pass follows a look at what an earlier one left in ``.grad``.
        self.is_staged = False
        cleanup.callback(self.restore_inputs)

    def meet_module(self, module: nn.Module, args: tuple) -> None:
        if module in self.known_modules:
            return
        self.known_modules.update(module.modules())
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return
        self.known_leaves.update(module.parameters())
        self.other_modules.append(module)
        self.cleanup.enter_context(preserved(module))

    def around(
        self, name: str, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> Any:
        if not self.running:
            self.keep_inputs(tensors_in((args, kwargs)))
        self.running.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            self.running.pop()

    def keep_inputs(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if is_dense(tensor) and tensor.is_leaf:
                self.inputs.setdefault(tensor, tensor.detach().clone())

    def restore_inputs(self) -> None:
        """The model may have written to them."""
        for tensor, values in self.inputs.items():
            if not tensor.equal(values):
                tensor.data.copy_(values)

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        self.note_stages(function)
        generator = kwargs.get("generator")
        if generator is not None and generator not in self.generators:
            self.generators.append(generator)
            self.cleanup.callback(RandomState([generator]).restore)
        leaves = [
            tensor
            for tensor in tensors_in((args, kwargs))
            if tensor.requires_grad and tensor.is_leaf
        ]
        for leaf in leaves:
            if leaf not in self.known_leaves:
                self.known_leaves.add(leaf)
                self.cleanup.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        result = function(*args, **kwargs)
        if leaves and self.running and any(t.grad_fn for t in tensors_in(result)):
            self.note_uses(leaves)
        return result

    def note_stages(self, function: Any) -> None:
        if function in BACKWARDS:
            self.has_run_backward = True
            self.is_staged |= self.has_read_gradient
        elif self.has_run_backward and name_of(function) == "grad":
            self.has_read_gradient = True

    def note_uses(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter) and leaf not in self.uses:
                self.uses[leaf] = Use(leaf, self.running[-1], users_line())
