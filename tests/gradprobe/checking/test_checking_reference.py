"""Runs each example of docs/checking.rst, with its fault and with its fix."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/checking.rst").read_text(encoding="utf-8")
_, *PIECES = re.split(r"(?m)^([a-z-]+)\n~+\n", PAGE)
SECTIONS = dict(zip(PIECES[::2], PIECES[1::2]))


def code(text, language):
    block = re.search(rf"code-block:: {language}\n\n((?:   .*\n|\n)+)", text).group(1)
    return "\n".join(line[3:] for line in block.splitlines())


def kinds(example, without):
    lines = [line[1:] for line in example.splitlines() if line[:1] != without]
    program = code(PAGE, "python").replace("# The example goes here.", "\n".join(lines))
    variables = {}
    exec(program, variables)
    return [finding.kind for finding in variables["findings"]]


def test_every_kind_is_explained():
    files = (ROOT / "gradprobe/experiments/checks").glob("*.py")
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    in_table = re.findall(r"\* - ``([a-z-]+)``", PAGE)
    in_source = re.findall(r'(?:finding|problem)\(\s*"([a-z-]+)"', source)
    assert set(in_source) == {*SECTIONS, *in_table}


@pytest.mark.parametrize("kind", SECTIONS)
def test_the_fault_gives_that_finding_and_the_fix_none(kind):
    example = code(SECTIONS[kind], "diff")
    first, *others = kinds(example, without="+")
    assert first == kind
    assert set(others) <= {"not-checked"}
    assert kinds(example, without="-") == []
