"""Finds the line of the user's code that is running."""

import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType

from ..data import SourceLine
from ..data.evidence.base import PACKAGE_FOLDERS, is_installed

NOT_THE_USERS = {"torch", "gradprobe"}
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def users_line(frame: FrameType | None = None) -> SourceLine | None:
    """From this frame outward, the first outside torch, gradprobe and Python's library."""
    return next(lines_from(frame), None)


def lines_from(frame: FrameType | None) -> Iterator[SourceLine]:
    frame = frame or inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # The handler of a mode or a subclass only passes on the call that we look for.
        is_handler = code.co_name == "__torch_function__"
        if not is_handler and is_users(
            code.co_filename, frame.f_globals.get("__name__", "")
        ):
            yield source_line(code.co_filename, frame.f_lineno, code.co_qualname)
        frame = frame.f_back


def line_that_calls(word: str) -> SourceLine | None:
    """A framework may only pass a call on. The script's line then has that word in it."""
    lines = lines_from(None)
    nearest = next(lines, None)
    if nearest is None or not nearest.in_library:
        return nearest
    own = next((line for line in lines if not line.in_library), None)
    return own if own and word in own.text else nearest


@lru_cache(maxsize=4096)
def is_users(file: str, module_name: str) -> bool:
    if module_name.partition(".")[0] in NOT_THE_USERS or file.startswith("<frozen"):
        return False
    path = Path(file)
    return is_installed(path) or not path.is_relative_to(STANDARD_LIBRARY)


@lru_cache(maxsize=4096)
def source_line(file: str, number: int, function: str) -> SourceLine:
    text = linecache.getline(file, number).strip()
    path = Path(file)
    return SourceLine(short_path(path), number, function, text, is_installed(path))


def short_path(path: Path) -> str:
    """A history travels, so it holds no more of a path than it takes to find the file."""
    for folder in path.parents:
        if folder.name in PACKAGE_FOLDERS:
            return path.relative_to(folder).as_posix()
    home = script_folder()
    if path.absolute().is_relative_to(home.parent):
        return Path(os.path.relpath(path, home)).as_posix()
    return path.name


def script_folder() -> Path:
    """A notebook or a test runner has no script of the user's, only a working folder."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or is_installed(Path(script)):
        return Path.cwd()
    return Path(script).absolute().parent
