"""Gradients that arrive, and are exactly 0."""

from collections.abc import Iterator

from ...data import Key, Status
from ...data.evidence.stops import EmptyCalls, ZeroGradient
from ...data.phrases import joined, listed, quoted
from ..case import Case
from ..rule import Claim, Group, Harm, Rule, Standing

STEPPED = ("round", "floor", "ceil", "trunc", "sign")
IS_FLAT = (
    "It is flat for every input that it gets. Check the size of that input, and the bias "
    "of the layer before."
)
#: What it means if an operation passes on nothing but zeros, and the mend.
MENDS = {
    "clamp": "Every value is beyond its limit. Use a smooth limit, such as softplus or tanh.",
    "softmax": "A softmax is flat over a dimension of size 1, and for a very large input. "
    "Check its dim.",
    "cross_entropy": "It is flat over a single class, and if every label is ignored. Print "
    "the logits' shape and the labels.",
    "ctc_loss": "With zero_infinity=True, an example that has too few frames for its labels "
    "gives no gradient. Print both lengths.",
    **dict.fromkeys(("relu", "tanh", "sigmoid"), IS_FLAT),
    **dict.fromkeys(
        STEPPED,
        "Its slope is 0 everywhere. Use a smooth function, or a straight-through estimator.",
    ),
}
ZERO_FACTOR = (
    "Print that factor. It may be a mask or a dropout that leaves nothing, a weight of 0 "
    "on a term, or a policy's advantages when all rewards are equal (see the tutorial on "
    "sampling gradients)."
)


class Zero(Rule):
    """Weights get a gradient of exactly 0 at each of the last eight steps. Under ``watch`` the
    finding gives the operation at which the gradient becomes 0, such as ``round``, a clamp,
    or a product with zeros. In reinforcement learning that factor is often the advantages,
    which are :ref:`all 0 when the rewards are equal <zero-advantages>`.

    It is a note for layers that wait for a zero-initialized weight's first update, for an
    expert that gets no example, and for a loss that has been driven to 0.
    """

    kind = "zero"
    group = Group.DEPTH
    standing = Standing(74, {Harm.STALL}, Harm.FADING)
    example = """
         def loss_at(step):
             hidden = model[0](x)
        -    code = hidden.round()
        +    code = hidden + (hidden.round() - hidden).detach()
             return F.cross_entropy(model[2](model[1](code + 1)), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        dead = case.deprived(Status.ZERO, lately=True)
        # A bias before BatchNorm, or an attention key's, rightly gets nothing.
        dead = [name for name in dead if not case.facts.is_bias(name)]
        empty = {name for _, event in case.events(EmptyCalls) for name in event.names}
        if idle := [name for name in case.owners(dead) if name in empty]:
            yield Claim(
                f"No example is given to {listed(idle)}, so their gradient is 0.",
                "If these are experts, check that the router's loss balances the load.",
                idle,
                is_problem=False,
            )
        if dead := [name for name in dead if case.owner(name) not in empty]:
            yield from explain(case, dead, empty)


def explain(case: Case, dead: list[str], empty: set[str]) -> Iterator[Claim]:
    when = f"at step {case.recent[0].number}"
    if len(case.recent) > 1:
        when = f"at each of the last {len(case.recent)} measured steps"
    seen = f"The gradient of {listed(case.owners(dead))} is exactly 0 {when}."
    outputs = {
        name: statuses == {Status.ZERO}
        for (kind, name), statuses in case.seen_lately.items()
        if kind == "output"
        and statuses & {Status.OK, Status.ZERO}
        and name not in empty
    }
    silent = [name for name in outputs if outputs[name]]
    # Later samples of the weights say nothing of a run that broke at its first update.
    all_zero = case.facts.all_zero if len(case.sound) > 1 else case.facts.began_zero
    zeroed = [name for name in all_zero if not case.facts.is_bias(name)]
    edge = edge_of(case, outputs)
    if waking := [name for name in zeroed if name not in dead]:
        # If no update is coming, "not-in-optimizer" says why.
        if not set(waking) <= case.not_optimized:
            advice = f"That should end with the first update of {listed(waking)}, all 0 so far."
            yield Claim(seen, advice, waking, is_problem=False)
    elif silent and len(silent) == len(outputs):
        yield flat_loss(case, seen, edge[0], silent[-1])
    elif zeroed and (
        not edge or set(case.owners(zeroed)) & {*edge, *after(outputs, edge)}
    ):
        advice = (
            f"The weights of {listed(case.owners(zeroed))} are all 0, so no signal passes "
            "either way. Initialize them at random."
        )
        yield Claim(seen, advice, case.owners(zeroed))
    elif edge:
        yield blocked(case, seen, edge, silent)
    else:
        yield without_input(case, seen, dead)


def edge_of(case: Case, outputs: dict[str, bool]) -> list[str]:
    """The last layer whose output gets 0, and the activation that follows it, if any."""
    silent = [name for name in outputs if outputs[name]]
    with_parameters = [name for name in silent if name in case.layers_with_parameters]
    last = (with_parameters or silent)[-1:]
    following = after(outputs, last)
    return last + [
        name for name in following if name not in case.layers_with_parameters
    ]


def after(outputs: dict[str, bool], layers: list[str]) -> list[str]:
    names = list(outputs)
    return names[names.index(layers[-1]) + 1 :][:1] if layers else []


def flat_loss(case: Case, seen: str, layer: str, last: str) -> Claim:
    seen += (
        f" The loss is flat, since the output of {quoted(last)} gets only zeros too."
    )
    was_alive = any(step.norm for step in case.sound)
    if was_alive and (case.is_learning or not case.is_watched):
        advice = (
            "It was not always so. That is fine if every example is now answered right."
        )
        return Claim(seen, advice, [last], is_problem=False)
    claim = located(case, seen, layer, [last])
    claim.is_problem = len(case.recent) > 1
    if case.reaches_beyond:
        claim.advice += (
            " If the loss runs through another model, look at that one first."
        )
    return claim


def blocked(case: Case, seen: str, edge: list[str], silent: list[str]) -> Claim:
    claim = located(case, seen, edge[0], edge, last=silent[-1])
    stop = stop_after(case, edge[0])
    if stop and stop.factor_is_zero:
        # A mask or a schedule may switch a part off for a while.
        claim.is_problem = Status.OK not in case.seen["output", edge[0]]
    elif case.outlines and not case.feeders and not suspects(case, silent[-1]):
        # An older history does not tell this from an expert that gets no example.
        first = next(key.name for key in case.keys if key.kind == "output")
        claim.is_problem = first in silent
    return claim


def located(
    case: Case, seen: str, layer: str, names: list[str], last: str = ""
) -> Claim:
    """What makes the gradient 0 after a layer, or else how to find that out."""
    stop = stop_after(case, layer)
    if stop and stop.factor_is_zero:
        seen += " It is multiplied by a factor that is all zeros."
        return Claim(seen, ZERO_FACTOR, names, line=stop.line)
    if stop:
        seen += f" It becomes 0 on its way back through {stop.operation}."
        advice = MENDS.get(stop.operation.lower(), "Print that operation's arguments.")
        return Claim(seen, advice, names, line=stop.line)
    last = last or names[-1]
    seen += f" It is lost in the code that reads the output of {quoted(last)}."
    if operations := suspects(case, last):
        seen += f" That code has {joined(operations, 'and')}, which can be flat."
    advice = (
        "Call retain_grad() on each result there, and find the first whose gradient is "
        "not 0."
    )
    if not case.is_watched:
        advice += " gradprobe.watch(model) does that for you."
    return Claim(seen, advice, names)


def stop_after(case: Case, layer: str) -> ZeroGradient | None:
    """Only since the layer last had a gradient: an earlier stop has gone away."""
    key = Key("output", layer)
    statuses = case.matrix("status", [key], case.recorded)[:, 0]
    alive = [
        s.number for s, status in zip(case.recorded, statuses) if status == Status.OK
    ]
    stops = [
        stop
        for step, stop in case.events(ZeroGradient)
        if layer in stop.names and step.number > max(alive, default=-1)
    ]
    return max(stops, key=lambda stop: stop.line is not None, default=None)


def suspects(case: Case, layer: str) -> list[str]:
    return [word for word in case.operations_after(layer) if word in MENDS]


def without_input(case: Case, seen: str, dead: list[str]) -> Claim:
    weights = [
        name
        for (kind, name), statuses in case.seen_lately.items()
        if kind == "parameter" and not case.facts.is_bias(name)
        if any(status.has_norm for status in statuses)
    ]
    advice = "Their layers' outputs do get a gradient, so check for an input of all 0."
    if not case.is_watched:
        advice += " Also check that recorder.step() comes before zero_grad()."
    # A few such weights are natural, as in an LSTM that reads a single step.
    return Claim(
        seen, advice, case.owners(dead), is_problem=2 * len(dead) > len(weights)
    )
