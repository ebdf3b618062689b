"""Tells causes from effects, so that one cause gives one finding."""

from collections.abc import Iterator
from typing import NamedTuple

from ..data import Finding
from ..data.phrases import joined, listed
from .case import Case
from .rule import Claim, Rule, Standing


class Found(NamedTuple):
    rule: Rule
    claim: Claim
    #: The layers of the turn that it concerns. Empty if it concerns the whole run.
    turn: tuple[str, ...] = ()

    @property
    def standing(self) -> Standing:
        return self.claim.standing or self.rule.standing


def apply(rule: Rule, case: Case) -> Iterator[Found]:
    turns = case.turns if rule.for_each_turn else {(): case}
    for layers, part in turns.items():
        for claim in rule.check(part):
            if layers:
                claim.seen = (
                    f"This concerns the steps that train {listed(layers)}. {claim.seen}"
                )
                claim.names = claim.names or list(layers)
            yield Found(rule, claim, layers)


def keep_causes(everything: list[Found]) -> list[Finding]:
    families: list[list[Found]] = []  # a cause, and then all that follows from it
    for found in sorted(everything, key=lambda each: each.standing.rank):
        for family in families:
            if any(explains(member, found) for member in family):
                family.append(found)
                break
        else:
            families.append([found])
    findings = [as_finding(cause, effects) for cause, *effects in families]
    return sorted(findings, key=lambda finding: finding.severity != "problem")


def explains(cause: Found, effect: Found) -> bool:
    is_known_effect = {effect.rule.kind, effect.standing.harm} & cause.standing.explains
    if not (cause.claim.is_problem and is_known_effect):
        return False
    if cause.turn and effect.turn and cause.turn != effect.turn:
        return False
    began = cause.claim.step
    followed = effect.claim.harm_step or effect.claim.step
    return began is None or followed is None or began <= followed


def as_finding(cause: Found, effects: list[Found]) -> Finding:
    rule, claim, _ = cause
    opening = f"{claim.seen} "
    if claim.line:
        opening = f"{claim.seen.removesuffix('.')}:\n    {claim.line}\n"
    elif rule.has_line and claim.is_problem:
        opening += "The line is not known. "
    has_done_harm = any(effect.claim.is_problem for effect in effects)
    is_problem = claim.is_problem and (has_done_harm or not claim.is_harmless_alone)
    pointer = f'See "{rule.kind}" in the diagnosis reference.'
    return Finding(
        rule.kind,
        "problem" if is_problem else "note",
        list(dict.fromkeys(claim.names)),
        opening + " ".join(filter(None, [claim.advice, consequence(effects), pointer])),
        claim.step,
        claim.examples,
        claim.micro_batch,
        claim.line,
    )


def consequence(effects: list[Found]) -> str:
    phrases: dict[str, str] = {}  # the earliest of each
    for effect in sorted(effects, key=lambda each: each.claim.step or 0):
        if (noticed_as := effect.standing.noticed_as) and effect.claim.is_problem:
            phrases.setdefault(noticed_as, noticed_as.format(step=effect.claim.step))
    if not phrases:
        return ""
    return f"This may also explain {joined(list(phrases.values()), 'and')}."
