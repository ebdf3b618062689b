"""Records each operation of a forward pass, to find the one at which a fault begins."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....data import SourceLine
from ....data.phrases import place
from ....inspection.containers import tensors_in
from ....inspection.formats import is_dense
from ....inspection.functions import UNWRITTEN, name_of, plain_name
from ....inspection.graphs import reachable
from ....inspection.source import users_line
from .samples import Sample
from .wording import described
from .wrapping import Mode, around_forwards

ENTRIES_KEPT = 2**14
UNTRACED = "code that cannot be traced, such as TorchScript"
#: A line, an operation's name, and how many results that pair has had before.
Key = tuple[SourceLine | None, str, int]


@dataclass
class Operation:
    name: str
    #: The innermost running module, or None in the step's own code.
    module: str | None
    line: SourceLine | None
    #: The module that ran last before it.
    previous: str | None
    parents: list[Key]
    requires_grad: bool

    @property
    def names(self) -> list[str]:
        return [] if self.module is None else [self.module]

    def place(self, model: nn.Module) -> str:
        where = "the step" if self.module is None else described(model, self.module)
        return f"{where}, at {self.name}{place(self.line)}"


class Trace(Mode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.operations: dict[Key, Operation] = {}
        self.samples: dict[Key, Sample] = {}
        self.producers = WeakIdKeyDictionary()
        self.counts: Counter[tuple[SourceLine | None, str]] = Counter()
        self.running: list[str] = []
        self.previous: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with around_forwards(self.model, self.around), self:
            yield

    def around(
        self, name: str, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> Any:
        self.running.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            self.previous = self.running.pop()

    def handle(self, function: Any, args: tuple, kwargs: dict) -> Any:
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            # Or its first reader would answer for what it did.
            if tensor.grad_fn is not None and tensor not in self.producers:
                self.record(UNTRACED, None, tensor, parents=[])
        parents = [self.producers[each] for each in inputs if each in self.producers]
        result = function(*args, **kwargs)
        written = args[0] if function is Tensor.__setitem__ else result
        for tensor in tensors_in(written):
            self.record(plain_name(name_of(function)), users_line(), tensor, parents)
        return result

    def record(
        self, name: str, line: SourceLine | None, tensor: Tensor, parents: list[Key]
    ) -> None:
        if not is_dense(tensor):
            return
        key = (line, name, self.counts[line, name])
        self.counts[line, name] += 1
        module = self.running[-1] if self.running else None
        self.operations[key] = Operation(
            name, module, line, self.previous, parents, tensor.requires_grad
        )
        if name not in UNWRITTEN:
            self.samples[key] = Sample(tensor, ENTRIES_KEPT)
        self.producers[tensor] = key

    def origin(self, last: Key, is_faulty: Callable[[Key], bool | None]) -> Key:
        """The earliest faulty result on a path to ``last`` that has no sound one.

        ``is_faulty`` gives None where it cannot tell.
        """
        verdict = functools.cache(is_faulty)

        def suspects_before(key: Key) -> list[Key]:
            parents = self.operations[key].parents
            return [each for each in parents if verdict(each) is not False]

        suspects = reachable([last], suspects_before)
        in_order = (key for key in self.operations if key in suspects)
        return next(key for key in in_order if key == last or verdict(key))
