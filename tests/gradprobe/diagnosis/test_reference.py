"""Runs each example of the diagnosis reference, with its fault and with its fix."""

import re
import textwrap
from pathlib import Path

import pytest

from gradprobe import diagnose
from gradprobe.diagnosis import explanation_of
from gradprobe.diagnosis.kinds import example_of, rules_by_kind

PAGE = (Path(__file__).parents[3] / "docs/diagnosis.rst").read_text(encoding="utf-8")
RELEASED = """
    alike batch-axis broadcast cleared-early clipped-while-scaled cut dead-units discarded
    exploding input-scale large-updates loss-input loss-target never-unscaled no-update
    non-finite not-cleared not-in-optimizer not-updated rising-loss rounded-away saturated
    skipped-step small-updates spike starved underflow unobserved unregistered unused
    vanishing zero zero-rate
"""


def code(text, language):
    block = re.search(rf"code-block:: {language}\n\n((?:   .*\n|\n)+)", text).group(1)
    return "\n".join(line[3:] for line in block.splitlines())


def findings(example="", without=""):
    lines = [line[1:] for line in example.splitlines() if line[:1] != without]
    program = code(PAGE, "python").replace("# The example goes here.", "\n".join(lines))
    variables = {}
    exec(textwrap.dedent(program), variables)
    return diagnose(variables["recorder"].history)


def test_released_kinds_remain():
    assert set(RELEASED.split()) <= set(rules_by_kind())


@pytest.mark.parametrize("kind", rules_by_kind())
def test_an_explanation_is_plain_text(kind):
    paragraphs = explanation_of(kind)
    assert paragraphs and all(paragraphs)
    assert not re.search(r"[`*<\n]|:\w+:|_tutorial", "".join(paragraphs))


def test_a_cause_explains_only_kinds_that_exist():
    for rule in rules_by_kind().values():
        named = {each for each in rule.standing.explains if isinstance(each, str)}
        assert named <= set(rules_by_kind())


def test_the_program_alone_is_healthy():
    assert findings() == []


@pytest.mark.parametrize(
    "kind", sorted(set(rules_by_kind()) - {"switched-off", "passed-over"})
)
def test_the_fault_gives_that_one_finding_and_the_fix_none(kind):
    example = example_of(kind)
    (finding,) = findings(example, without="+")
    assert finding.kind == kind
    assert (finding.severity == "note") == ("Always a note" in explanation_of(kind)[0])
    assert findings(example, without="-") == []
