"""What has happened to the parameters' ``.grad``: who was reached, and who cleared."""

import weakref
from collections.abc import Collection

from torch import Tensor

from .. import _torch
from ..measuring.norms import elements


class Marks:
    """Notes each ``.grad`` as it is now, without holding on to it."""

    def __init__(self, gradients: dict[str, Tensor]) -> None:
        self.tensors = {name: weakref.ref(each) for name, each in gradients.items()}
        self.versions = {name: _torch.version(each) for name, each in gradients.items()}

    def is_same_tensor(self, name: str, gradient: Tensor) -> bool:
        return name in self.tensors and self.tensors[name]() is gradient

    def is_untouched(self, name: str, gradient: Tensor) -> bool:
        if not self.is_same_tensor(name, gradient):
            return False
        return self.versions[name] == _torch.version(gradient)

    def changed_among(self, gradients: dict[str, Tensor]) -> set[str]:
        return {
            name
            for name, gradient in gradients.items()
            if not self.is_untouched(name, gradient)
        }


def gradients_of(
    parameters: dict[str, Tensor], names: Collection[str] | None = None
) -> dict[str, Tensor]:
    """Each ``.grad`` that is not None."""
    return {
        name: gradient
        for name, parameter in parameters.items()
        if (names is None or name in names) and (gradient := parameter.grad) is not None
    }


def all_zero(gradients: Collection[Tensor]) -> bool:
    """The smallest come first, since one element that is not zero settles it."""
    by_size = sorted(gradients, key=Tensor.numel)
    return not any(elements(gradient).any() for gradient in by_size)


class Accumulation:
    """Notices when the gradients that the latest backward pass left are cleared."""

    def __init__(
        self, parameters: dict[str, Tensor], marks: Marks, reached: set[str]
    ) -> None:
        self.parameters = parameters
        self.marks = marks
        self.names = marks.versions.keys() & reached

    def was_cleared(self, optimized: set[str], by_hand: bool) -> bool:
        """Parameters that no optimizer holds do not count: nobody may clear those."""
        names = (self.names & optimized) or self.names
        if not names:
            return False
        gradients = gradients_of(self.parameters, names)
        if not gradients:
            return True
        if not all(self.marks.is_untouched(*item) for item in gradients.items()):
            return all_zero(gradients.values())
        # Loops that update by hand clear through ``.data``, which leaves no mark.
        return by_hand and all_zero(gradients.values())
