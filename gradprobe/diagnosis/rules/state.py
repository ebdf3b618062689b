"""A model whose mode, flags or weights are not what the loop takes them to be."""

import math
from collections.abc import Iterator

from ...data.evidence.layers import Modes
from ...data.evidence.loop import ChangedBetweenUpdates
from ...data.phrases import count, listed, quoted, size
from .. import thresholds as limit
from ..case import Case
from ..rule import WRECK, Claim, Group, Rule, Standing


class EvalMode(Rule):
    """*Needs watch.* Dropout or BatchNorm layers train in ``eval()`` mode. Dropout then does
    nothing, and BatchNorm keeps old statistics that the weights drift away from.

    It is a problem if the whole model turns from training to eval mode and stays there, as
    when validation does not switch back. It is a note if it was so from the start, or if
    only a part turns. A part that is in eval mode from the start is taken to be meant.
    """

    kind = "eval-mode"
    group = Group.LOOP
    standing = Standing(47, {"large-updates", *WRECK})
    certain_after = limit.LOOP
    example = """
         model.insert(2, nn.Dropout(0.1))

         def train_step(step):
             optimizer.zero_grad()
             loss_at(step).backward()
             optimizer.step()
             if step == 9:
                 model.eval()  # to validate
        +        model.train()
    """

    def check(self, case: Case) -> Iterator[Claim]:
        changes = case.events(Modes)
        ends = [step.number for step, _ in changes[1:]] + [case.steps[-1].number + 1]
        claims = []
        before: Modes | None = None
        for (step, modes), end in zip(changes, ends):
            if end - step.number >= limit.LOOP:
                claims.append(judge_modes(before, modes, step.number))
            before = modes
        if found := list(filter(None, claims)):
            yield max(found, key=lambda claim: claim.is_problem)


def judge_modes(before: Modes | None, modes: Modes, step: int) -> Claim | None:
    turned = [name for name in modes.names if not before or name not in before.names]
    if not turned or before is None and modes.model_is_training:
        return None
    layers = f"{count(len(turned), 'layer')} whose work depends on the mode: {listed(turned)}"
    if before is None:
        seen = f"The model trains in eval() mode from the start. It has {layers}."
        advice = (
            "Unless you mean that, call model.train() after whatever last switched it: "
            "a validation before the first step, or loading a pretrained model."
        )
        return Claim(seen, advice, turned, step, is_problem=False)
    if modes.model_is_training:
        seen = f"From step {step}, eval() mode is on in {layers}."
        advice = "Unless you mean that, call train() on them after each validation."
        return Claim(seen, advice, turned, step, is_problem=False)
    seen = f"From step {step}, the model trains in eval() mode. It has {layers}."
    advice = "Call model.train() after each validation."
    return Claim(seen, advice, turned, step)


class NotFrozen(Rule):
    """``module.requires_grad = False`` only makes an attribute that torch never reads. The
    module's parameters go on training. The method, with an underscore, sets the flag of
    each parameter.
    """

    kind = "not-frozen"
    group = Group.LEFT_OUT
    standing = Standing(33)
    certain_after = 1
    example = """
        -model[0].requires_grad = False
        +model[0].requires_grad_(False)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        trained = case.trained_parameters
        modules = [
            module
            for module in case.facts.flagged_frozen
            if any(not module or name.startswith(f"{module}.") for name in trained)
        ]
        if modules:
            yield Claim(
                f"requires_grad = False was set on the module {listed(modules)}. That "
                "froze nothing: its parameters still train.",
                f"Call requires_grad_(False) on {quoted(modules[0])} instead.",
                modules,
            )


class Overwritten(Rule):
    """*Needs watch.* Always a note. Between two updates, something other than the optimizer
    changed weights that it trains, and by more than the last update did. Averaged weights
    that are loaded for validation and never swapped out do this. So do a rollback to a
    checkpoint, pruning and Lookahead, on purpose.
    """

    kind = "overwritten"
    group = Group.LOOP
    standing = Standing(48)
    example = """
         start = model[0].weight.detach().clone()

         def train_step(step):
             optimizer.zero_grad()
             loss_at(step).backward()
             optimizer.step()
             if step % 4 == 3:
                 live = model[0].weight.detach().clone()
                 model[0].weight.data.copy_(start)  # to validate
        +        model[0].weight.data.copy_(live)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        trained = set(case.trained_parameters)
        changes = [
            (step, event)
            for step, event in case.events(ChangedBetweenUpdates)
            if event.last_update < event.change < math.inf
            and trained.intersection(event.names)
        ]
        if not changes:
            return
        step, event = changes[0]
        layers = case.owners([name for name in event.names if name in trained])
        seen = (
            f"Before step {step.number}, the weights of {listed(layers)} changed outside "
            f"any update: by {size(event.change)}, where the last update had moved them "
            f"by {size(event.last_update)}."
        )
        if len(changes) > 1:
            seen += f" That was seen {count(len(changes), 'time')}."
        advice = (
            "Unless you mean that, look at what runs between those steps: averaged or "
            "saved weights that are loaded for validation must be swapped out again."
        )
        yield Claim(seen, advice, layers, step.number, is_problem=False)
