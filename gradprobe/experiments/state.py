"""Keep what a step may change, and put it back."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .chance import RandomState, generators_of


@contextmanager
def preserved(*models: nn.Module, generators: Iterable[Any] = ()) -> Iterator["State"]:
    """Leave the models and the random state as they were, even after an exception.

    Inside the block every ``.grad`` starts as None, so that no step adds to the
    user's own. The cost is one copy of the weights and buffers.

    :param generators: any besides the global ones and the models' own.
    """
    together = nn.ModuleList(models)
    state = State(together, generators)
    gradients = SavedGradients(together)
    try:
        state.restore()
        yield state
    finally:
        state.restore()
        gradients.restore()


class State:
    """Weights, buffers, dtypes, modes, attributes and the random state."""

    def __init__(self, model: nn.Module, generators: Iterable[Any]) -> None:
        self._saved_modules = [SavedModule(module) for module in model.modules()]
        tensors = {
            id(each): each for saved in self._saved_modules for each in saved.tensors()
        }
        self._tensors = [SavedTensor(tensor) for tensor in tensors.values()]
        self._random = RandomState([*generators_of(model), *generators])

    def restore(self) -> None:
        """Go back to the start of the block, where every ``.grad`` is None."""
        for module in self._saved_modules:
            module.restore()
        for tensor in self._tensors:
            tensor.restore()
        self._random.restore()


class SavedModule:
    """Which object each of a module's names stands for, and what its lists and dicts hold."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.training = module.training
        self.registered = registered_tensors(module)
        if any(map(nn.parameter.is_lazy, self.registered.values())):
            raise ValueError(
                f"The model has a {type(module).__name__} with no weights yet. "
                "Run one forward pass first."
            )
        self.attributes = dict(vars(module))
        self.containers = [
            (each, copy.copy(each) if each else ())
            for each in self.attributes.values()
            if isinstance(each, list | dict | set | deque)
        ]

    def tensors(self) -> list[Tensor]:
        plain = [
            value
            for value in self.attributes.values()
            if type(value) is Tensor and value.is_leaf and not value.requires_grad
        ]
        return [*self.registered.values(), *plain]

    def restore(self) -> None:
        # DDP's attributes mirror its reducer, which cannot be turned back.
        if not isinstance(self.module, DistributedDataParallel):
            vars(self.module).clear()
            vars(self.module).update(self.attributes)
            for container, contents in self.containers:
                if container or contents:
                    refill(container, contents)
        # TorchScript keeps these outside of Python.
        now = registered_tensors(self.module)
        for name, tensor in self.registered.items():
            if now.get(name) is not tensor:
                setattr(self.module, name, tensor)
        if self.module.training != self.training:
            self.module.training = self.training


def registered_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {**dict(parameters), **dict(buffers)}


def refill(container: Any, contents: Any) -> None:
    """One that is as it was is left alone, since torch may be going through it."""
    if identities(container) == identities(contents):
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return list(map(id, [*container, *values]))


class SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.requires_grad = tensor.requires_grad
        # Writing through .data leaves the version alone, so a graph that the user
        # still holds stays valid.
        self.memory = tensor.data
        self.values = self.memory.clone()

    def restore(self) -> None:
        if self.tensor.is_leaf:
            self.tensor.grad = None
        if self.tensor.is_inference():  # it cannot have been written to
            return
        if not is_expanded(self.memory):
            self.memory.copy_(self.values)
        self.tensor.data = self.memory  # undoes a change of dtype, device or layout
        if self.tensor.is_leaf:
            self.tensor.requires_grad_(self.requires_grad)


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share their memory, in which case torch refuses any write."""
    if tensor.layout != torch.strided:
        return False
    dimensions = zip(tensor.shape, tensor.stride())
    return any(size > 1 and stride == 0 for size, stride in dimensions)


class SavedGradients:
    """The user's own ``.grad`` tensors, set aside."""

    def __init__(self, model: nn.Module) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        self.gradients = [(each, each.grad) for each in tensors if each.is_leaf]
        # These are views of DDP's buckets, which the next backward pass overwrites.
        self.overwritten = [
            (parameter.grad, parameter.grad.clone())
            for module in model.modules()
            if isinstance(module, DistributedDataParallel)
            and module.gradient_as_bucket_view
            for parameter in module.parameters()
            if parameter.grad is not None
        ]

    def restore(self) -> None:
        for gradient, values in self.overwritten:
            gradient.copy_(values)
        for tensor, saved in self.gradients:
            tensor.grad = saved
