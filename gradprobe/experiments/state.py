"""Keep what a step may change, and put it back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..inspection.formats import is_dense
from .chance import RandomState, generators_among, global_generators
from .holdings import CONTAINERS, SavedContainer, holdings_of


@contextmanager
def preserved(*models: nn.Module, generators: Iterable[Any] = ()) -> Iterator["State"]:
    """Leave the models and the random state as they were, even after an exception.

    Inside the block every ``.grad`` starts as None, so that no step adds to the
    user's own. The cost is one copy of the tensors that the models hold.

    :param generators: any besides the global ones and the models' own.
    """
    together = nn.ModuleList(models)
    state = State(together, generators)
    with ExitStack() as cleanup:
        cleanup.callback(SavedGradients(together, state.tensors).restore)
        cleanup.callback(state.restore)
        state.restore()
        yield state


class State:
    """Weights, buffers, dtypes, modes, attributes and the random state."""

    def __init__(self, model: nn.Module, generators: Iterable[Any]) -> None:
        modules = [SavedModule(module) for module in model.modules()]
        held = holdings_of(model)
        tensors = [*model.parameters(), *model.buffers(), *filter(is_plain_leaf, held)]
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._saved: list[Any] = [
            *(SavedContainer(each) for each in held if isinstance(each, CONTAINERS)),
            *modules,
            *map(SavedTensor, self.tensors),
            *map(SavedArray, filter(is_writable_array, held)),
            RandomState(
                [*global_generators(model), *generators_among(held), *generators]
            ),
        ]

    def restore(self) -> None:
        """Go back to the start of the block, where every ``.grad`` is None."""
        for saved in self._saved:
            saved.restore()


class SavedModule:
    """What TorchScript keeps outside of a module's attributes."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.training = module.training
        self.registered = registered_tensors(module)
        if any(map(nn.parameter.is_lazy, self.registered.values())):
            raise ValueError(
                f"The model has a {type(module).__name__} with no weights yet. "
                "Run one forward pass first."
            )

    def restore(self) -> None:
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


def is_plain_leaf(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.is_leaf and not value.is_nested


def is_writable_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable


class SavedArray:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.values = array.copy()

    def restore(self) -> None:
        np.copyto(self.array, self.values)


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
        if not (is_expanded(self.memory) or self.is_unchanged_data()):
            self.memory.copy_(self.values)
        self.tensor.data = self.memory  # undoes a change of dtype, device or layout
        if self.tensor.is_leaf:
            self.tensor.requires_grad_(self.requires_grad)

    def is_unchanged_data(self) -> bool:
        """It may be mapped from a read-only file, where a write would crash."""
        is_data = type(self.tensor) is Tensor and self.memory.is_cpu
        return is_data and is_dense(self.memory) and self.memory.equal(self.values)


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share their memory, in which case torch refuses any write."""
    if tensor.layout != torch.strided:
        return False
    dimensions = zip(tensor.shape, tensor.stride())
    return any(size > 1 and stride == 0 for size, stride in dimensions)


class SavedGradients:
    """The user's own ``.grad`` tensors, set aside."""

    def __init__(self, model: nn.Module, tensors: list[Tensor]) -> None:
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
