"""Torch's functions, as a ``TorchFunctionMode`` sees them: their names and their habits."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

#: Python's operators, by the functions that they stand for.
OPERATORS = {
    **dict.fromkeys(["truediv", "rtruediv", "itruediv", "rdiv", "idiv"], "div"),
    **dict.fromkeys(["rsub", "isub"], "sub"),
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["rmul", "imul"], "mul"),
    **dict.fromkeys(["rpow", "ipow"], "pow"),
    "getitem": "indexing",
    "setitem": "assignment",
    "array": "numpy",
}
#: These hand a tensor's values to Python, so nobody can tell where they go.
EXITS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__dlpack__"}
#: These return whatever the memory held before.
UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty"}


@lru_cache(maxsize=1024)
def name_of(function: Callable[..., Any]) -> str:
    """Such as "__iadd__", or "data" for reading ``tensor.data``."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return getattr(getattr(function, "__self__", None), "__name__", name)
    return name


def plain_name(name: str) -> str:
    """The word for it in a message."""
    word = re.sub(r"^(linalg|fft|special)_", r"\1.", name.strip("_"))
    return OPERATORS.get(word, word)


def is_in_place(name: str) -> bool:
    """Whether it writes to its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
