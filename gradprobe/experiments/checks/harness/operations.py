"""The operations in a module that can explain a gap between backward and the truth."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....data import SourceLine
from ....data.phrases import place
from ....inspection.containers import tensors_in
from ....inspection.formats import is_dense
from ....inspection.functions import EXITS, name_of, plain_name
from ....inspection.graphs import reachable
from ....inspection.source import users_line
from .wrapping import Mode

STAIRCASES = {
    *("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli"),
    *("argmax", "argmin", "multinomial", "gumbel_softmax"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
}
DETACHING = {"detach", "data", "tensor"}
MOST_STOPS = 3


class Site(NamedTuple):
    name: str
    line: SourceLine | None

    def __str__(self) -> str:
        return f"{self.name}{place(self.line)}"


class Operations(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.staircase: Site | None = None
        self.exit: Site | None = None
        #: The stop-gradients that the output is made from. Set by ``find_stops``.
        self.stops: list[Site] = []
        self.made_from: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.stopped_at: dict[Tensor, Site] = {}

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        full_name = name_of(function)
        name = plain_name(full_name)
        inputs = tensors_in((args, kwargs))
        needs_gradient = any(each.requires_grad for each in inputs)
        result = function(*args, **kwargs)
        if name in STAIRCASES:
            self.staircase = self.staircase or Site(name, users_line())
        if full_name in EXITS and (needs_gradient or inputs[0] in self.stopped_at):
            self.exit = self.exit or Site(name, users_line())
        is_stop = name in DETACHING or not torch.is_grad_enabled()
        for tensor in tensors_in(args[0] if name == "assignment" else result):
            self.made_from[tensor] += inputs
            if is_stop and needs_gradient and tensor.is_floating_point():
                word = name if name in DETACHING else "no_grad"
                self.stopped_at[tensor] = Site(word, users_line())
        return result

    def find_stops(self, outputs: list[Tensor], module: nn.Module) -> None:
        """Those that go into what the module stores are left out: they keep an estimate."""
        stored = set(map(memory_of, stored_in(module)))
        writes = [each for each in self.made_from if memory_of(each) in stored]
        suspects = self.ancestors(outputs) - self.ancestors(writes)
        sites = [site for tensor, site in self.stopped_at.items() if tensor in suspects]
        self.stops = list(dict.fromkeys(sites))[:MOST_STOPS]

    def ancestors(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        return set(reachable(tensors, lambda tensor: self.made_from.get(tensor, [])))


def stored_in(module: nn.Module) -> list[Tensor]:
    """What a module holds and does not learn by its gradient."""
    frozen = [each for each in module.parameters() if not each.requires_grad]
    return [*module.buffers(), *frozen]


def memory_of(tensor: Tensor) -> int:
    has_memory = is_dense(tensor) and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if has_memory else id(tensor)
