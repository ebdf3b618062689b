"""What gradprobe could not measure, so that silence is not taken for health."""

from collections.abc import Iterator

from ...data.phrases import listed
from ..case import Case
from ..rule import Claim, Group, Rule, Standing

#: How the recorder's reason begins, for a layer that was never called and yet learns.
USED_WITHOUT_A_CALL = "it ran unhooked"


class Unobserved(Rule):
    """Always a note. A layer's output gradient :ref:`could not be measured <limits>`, and
    the finding says why. Training is not affected.
    """

    kind = "unobserved"
    group = Group.UNMEASURED
    standing = Standing(93)
    example = """
         def train_step(step):
             optimizer.zero_grad()
             logits = model(x)
             penalty = 0.01 * logits.square().mean()
        -    penalty.backward(retain_graph=True)
        -    F.cross_entropy(logits, y).backward()
        +    (F.cross_entropy(logits, y) + penalty).backward()
             optimizer.step()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        reasons = case.facts.unobserved
        for reason in dict.fromkeys(reasons.values()):
            if reason.startswith(USED_WITHOUT_A_CALL):
                continue
            names = [name for name in reasons if reasons[name] == reason]
            yield Claim(
                f"The output gradient of {listed(names)} could not be observed: {reason}.",
                "Training is not affected, and the parameters' gradients are still recorded.",
                names,
                is_problem=False,
            )


class PassedOver(Rule):
    """Always a note. Optimizers take turns, as a GAN's do, and ``every=`` passes over all the
    turns of one. With two that alternate, any even number does that.
    """

    kind = "passed-over"
    group = Group.UNMEASURED
    standing = Standing(95)
    example = ""  # the reference's program records every step

    def check(self, case: Case) -> Iterator[Claim]:
        if layers := case.owners(case.never_in_turn):
            yield Claim(
                f"The optimizer of {listed(layers)} stepped only at steps that every= passed "
                "over, so most faults there would be missed.",
                "Each optimizer's turn counts as a step. Choose an every= that shares no "
                "factor with the number of turns in a round, such as 1 or 19.",
                layers,
                is_problem=False,
            )


class SwitchedOff(Rule):
    """Always a note. One of gradprobe's own measurements failed, as when memory runs out,
    and was switched off. Training went on, but a fault that only this measurement shows
    would be missed.
    """

    kind = "switched-off"
    group = Group.UNMEASURED
    standing = Standing(94)
    example = ""  # no program of the user's brings it about

    def check(self, case: Case) -> Iterator[Claim]:
        for measurement, why in case.facts.switched_off.items():
            yield Claim(
                f"gradprobe switched off {measurement} {why.rstrip('.')}.",
                "Training was not affected, but what that would have shown is unknown.",
                is_problem=False,
            )
