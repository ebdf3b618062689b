"""Does ``forward`` use a parameter that an optimizer would never get?"""

from ...data import Finding
from ...data.phrases import place
from .harness.subject import Subject
from .harness.survey import Use
from .harness.wording import described, finding

QUESTION = "whether a parameter is made anew or unregistered"


def run(subject: Subject) -> list[Finding]:
    registered_now = set(subject.model.parameters())
    anew = made_anew(subject)
    lasting = [
        use
        for parameter, use in subject.second_uses.items()
        if parameter in subject.first_uses
        and parameter not in subject.registered_at_first
    ]
    late = [use for use in lasting if use.parameter in registered_now]
    unregistered = [use for use in lasting if use.parameter not in registered_now]

    findings = []
    if anew:
        message = (
            f"Each forward pass makes a new parameter, {first_use(subject, anew)}. "
            "What it learns is thrown away. Make it once, in __init__."
        )
        findings.append(problem("made-anew", anew, message))
    if late:
        message = (
            f"The first forward pass makes a parameter, {first_use(subject, late)}. "
            "An optimizer that is built before then never updates it. Make it in "
            "__init__."
        )
        findings.append(problem("made-anew", late, message))
    if unregistered:
        message = (
            "model.parameters() does not list a parameter that is "
            f"{first_use(subject, unregistered)}. So it is not trained, saved or moved "
            "with the model. Use nn.ModuleList or nn.ModuleDict, not a list or dict."
        )
        findings.append(problem("unregistered", unregistered, message))
    return findings


def made_anew(subject: Subject) -> list[Use]:
    """Uses of a new parameter, on a line whose last one has been dropped."""
    dropped = subject.first_uses.keys() - subject.second_uses.keys()
    lines = {subject.first_uses[parameter].line for parameter in dropped}
    return [
        use
        for parameter, use in subject.second_uses.items()
        if parameter not in subject.registered_at_first
        and parameter not in subject.first_uses
        and use.line in lines
    ]


def first_use(subject: Subject, uses: list[Use]) -> str:
    return f"used in {described(subject.model, uses[0].module)}{place(uses[0].line)}"


def problem(kind: str, uses: list[Use], message: str) -> Finding:
    names = [use.module for use in uses]
    return finding(kind, "problem", names, message, line=uses[0].line)
