"""Gradients that vanish or explode from layer to layer, and single starved layers."""

import math
from collections.abc import Iterator
from statistics import median

import numpy as np

from ...data import Status, Step
from ...data.phrases import listed, quoted, size
from .. import thresholds as limit
from ..case import Case, spread, table_of
from ..chains import chains, feeders_by_order, recurrent_stacks
from ..rule import WRECK, Claim, Group, Harm, Rule, Standing

Profile = dict[str, float]  # the positive norms of one step, in forward order
Profiles = list[tuple[Step, Profile]]

ADVICE = {
    "vanishing": "Each layer shrinks the gradient, so the first ones barely learn. Try He "
    "initialization with ReLU, in place of small weights or sigmoids.",
    "exploding": "Each layer magnifies the signal, or the gradient. Try smaller initial "
    "weights, or scale down each residual branch.",
}


#: An explosion that begins during the run, which another fault may explain.
DIVERGING = Standing(60, WRECK, Harm.WRECK, "the gradients that blow up by step {step}")


class Vanishing(Rule):
    """The gradient :doc:`shrinks from layer to layer
    </advanced/vanishing_exploding_tutorial>`, drops a millionfold at one layer, or is tiny
    everywhere. A milder slope is a note. The first five steps are judged by themselves, so
    a bad start is told however long the run is.

    Depth follows the graph, so two towers are never taken for one chain.
    The layers of a stacked RNN are a chain of their own.
    """

    kind = "vanishing"
    group = Group.DEPTH
    standing = Standing(
        73, {"zero", Harm.STALL}, Harm.FADING, "the vanishing gradients"
    )
    for_each_turn = True
    example = """
         layers = []
         for _ in range(8):
             layers.append(nn.Linear(16, 16))
        -    layers.append(nn.Sigmoid())
        +    layers.append(nn.Tanh())
         model = nn.Sequential(*layers, nn.Linear(16, 2))
    """

    def check(self, case: Case) -> Iterator[Claim]:
        yield from over_depth(case, grows=False)


def over_depth(case: Case, grows: bool) -> Iterator[Claim]:
    if not case.recorded:
        return
    first = judge(case, case.recorded[:1], grows)
    start = judge(case, case.recorded[: limit.FIRST_STEPS], grows)
    later_steps = spread(case.recorded[limit.FIRST_STEPS :], limit.STEPS_FITTED)
    later = judge(case, later_steps, grows)
    if grows:
        # An exploding start wrecks the weights at once, so the first step is judged alone.
        if first and (first.is_problem or not start):
            start = first
        elif start and not first:
            start.standing = DIVERGING
        if start and case.ruin:
            start.is_problem = True
        if later:
            later.standing = DIVERGING
    if start and (start.is_problem or not (later and later.is_problem)):
        if later_steps and not later and not grows:
            start.seen += " Later in the run it eases, but the start is slow."
        yield start
    # Once all is learned, the gradients are rightly next to nothing.
    elif later and not case.is_learning:
        yield later


def judge(case: Case, steps: list[Step], grows: bool) -> Claim | None:
    outputs = layer_profiles(case, steps)
    matrices = set(filter(case.facts.is_weight, case.facts.parameters))
    weights = profiles(steps, "parameter", matrices)
    # Within one module, the order of the weights says nothing of depth.
    by_layer = [(step, of_layers(case, norms)) for step, norms in weights]
    claims = []
    for chain in chains(case, outputs[0][1] if outputs else {}):
        claims.append(by_slope(along(chain, outputs), "output", grows))
        if not case.zero_at_start:
            claims.append(by_slope(along(chain, by_layer), "weight", grows))
            claims.append(None if grows else by_cliff(along(chain, outputs)))
    for claim in filter(None, claims):
        if not case.feeders:
            claim.seen += " Depth is taken from the order of the calls."
            claim.is_problem &= len(case.heads) < 2
    for stack in recurrent_stacks(case):
        within = by_slope(along(stack, weights), "weight", grows)
        if within and within.is_problem:
            within.advice = (
                "Stack fewer recurrent layers, or add a skip connection around each."
            )
        claims.insert(0, within)  # it says more than the drop across the whole RNN
    claims.append(by_size(case, weights, grows))
    return max(filter(None, claims), key=lambda claim: claim.is_problem, default=None)


def along(chain: list[str], steps: Profiles) -> Profiles:
    return [
        (step, {name: norms[name] for name in chain if name in norms})
        for step, norms in steps
    ]


def profiles(steps: list[Step], kind: str, names: set[str]) -> Profiles:
    """A layer's calls count as one: a gradient that fades through time is no fault."""
    found = []
    for step in steps:
        table = table_of(step)
        norms: Profile = {}
        for place in np.flatnonzero(table.statuses == Status.OK).tolist():
            key = table.keys[place]
            if key.kind == kind and key.name in names:
                norms[key.name] = math.hypot(
                    norms.get(key.name, 0.0), table.norms[place]
                )
        if norms:
            found.append((step, norms))
    return found


def layer_profiles(case: Case, steps: list[Step]) -> Profiles:
    layers = case.facts.weighted_layers()
    layers = layers if len(layers) > 1 else set(case.facts.types)  # as with include=
    # An adapter's first half gets its gradient through the second, which begins at 0.
    order = [name for kind, name in case.seen if kind == "output" and name in layers]
    feeders = case.feeders or feeders_by_order(case, order)
    waking = case.owners(case.zero_at_start)
    waiting = {name for layer in waking for name in feeders.get(layer, [])}
    return profiles(steps, "output", layers - waiting)


def of_layers(case: Case, norms: Profile) -> Profile:
    return {case.facts.parameters[name].owner: norm for name, norm in norms.items()}


def span(norms: Profile) -> float:
    """Decades of change, going backward. Both the ends and the trend must show it."""
    logs = np.log10(list(norms.values()))
    if len(logs) < 3:
        return 0.0
    places = np.arange(len(logs))[:: len(logs) // 100 + 1]
    left, right = (places[each] for each in np.triu_indices(len(places), 1))
    slopes = np.sort((logs[left] - logs[right]) / (right - left))
    # The median over pairs ignores an odd layer. Among three, it could not.
    if len(logs) > 3:
        slopes = slopes[[(len(slopes) - 1) // 2, len(slopes) // 2]]
    spans = [float(logs[0] - logs[-1]), *(slopes * (len(logs) - 1)).tolist()]
    return min(spans, key=abs) if min(spans) * max(spans) > 0 else 0.0


def by_slope(steps: Profiles, what: str, grows: bool) -> Claim | None:
    if not steps:
        return None
    spans = sorted((span(norms), index) for index, (_, norms) in enumerate(steps))
    decades, index = spans[len(spans) // 2]
    if abs(decades) < math.log10(limit.SPAN_NOTE) or grows != (decades > 0):
        return None
    step, norms = steps[index]
    names = list(norms)
    kind = "exploding" if decades > 0 else "vanishing"
    seen = (
        f"Going backward through {len(names)} layers at step {step.number}, the {what} "
        f"gradient {'grows' if decades > 0 else 'shrinks'} from {size(norms[names[-1]])} "
        f"at {quoted(names[-1])} to {size(norms[names[0]])} at {quoted(names[0])}. That is "
        f"a factor of about {size(10 ** (decades / (len(names) - 1)))} at each layer."
    )
    is_problem = abs(decades) >= math.log10(limit.SPAN_PROBLEM)
    advice = ADVICE[kind]
    drops = np.diff(np.log10(list(norms.values())))
    if not grows and drops.max() > limit.ONE_PLACE * drops.sum():
        # A last layer that starts small, as a policy's does, is no slope and no cliff.
        if drops.sum() < -math.log10(limit.CLIFF):
            return None
        before, after = names[drops.argmax() : drops.argmax() + 2]
        advice = (
            f"Most of it is lost in one place, between {quoted(before)} and {quoted(after)}. "
            "Look there for something nearly flat, or a normalization that erases its input."
        )
    if not is_problem:
        advice = (
            "Networks often train with a slope like this. Act only if yours does not."
        )
    return Claim(seen, advice, names[:3], steps[0][0].number, is_problem)


def by_size(case: Case, weights: Profiles, grows: bool) -> Claim | None:
    if not weights:
        return None
    step, norms = weights[0]
    names = sorted(norms, key=norms.__getitem__, reverse=True)[:3]
    outputs = profiles([step], "output", set(case.facts.types))
    at_loss = gradient_at_loss(case, outputs[0][1]) if outputs else math.inf
    typical = median(norms.values())
    if grows and typical > min(limit.HUGE, limit.GAIN * at_loss):
        seen = (
            f"At step {step.number} the typical weight gradient is {size(typical)}, and "
            f"that of {quoted(names[0])} is the largest."
        )
        advice = (
            "The activations or the loss are huge. Check the size of the inputs and "
            "targets, and then try smaller initial weights."
        )
        return Claim(seen, advice, names, step.number)
    peak = max(max(norms.values()) for _, norms in weights)
    if not grows and peak < limit.TINY:
        seen = (
            f"From step {step.number} on, even the largest weight gradient, that of "
            f"{quoted(names[0])}, is only {size(peak)}."
        )
        advice = (
            "Check for initial weights that are tiny, or a loss that is scaled down."
        )
        return Claim(seen, advice, names, step.number)
    return None


def gradient_at_loss(case: Case, outputs: Profile) -> float:
    """That of the strongest head. With no graph, the last calls stand in for the heads."""
    of_heads = [norm for name, norm in outputs.items() if name in case.heads]
    return max(of_heads or list(outputs.values())[-2:])


def by_cliff(steps: Profiles) -> Claim | None:
    found = []
    for step, norms in steps:
        names = list(norms)
        values = np.array(list(norms.values()), dtype=float)
        before = np.maximum.accumulate(values)[:-1]
        for place in np.flatnonzero(before < limit.CLIFF * values[1:])[:1]:
            seen = (
                f"At step {step.number} the output gradient drops from "
                f"{size(values[place + 1])} at {quoted(names[place + 1])} to "
                f"{size(values[place])} at {quoted(names[place])}, the layer before it."
            )
            advice = (
                "The code between them is nearly flat, as a saturated sigmoid or softmax "
                f"is. Check the size of the output of {quoted(names[place])}."
            )
            pair = names[place : place + 2]
            found.append(Claim(seen, advice, pair, step.number))
    return found[0] if 2 * len(found) > len(steps) else None


class Starved(Rule):
    """Always a note. One layer's output gradient is thousands of times smaller than that of
    the layers around it. Here a gate is divided by itself, as the router of a top-1 mixture
    of experts is when its one weight is normalized.
    """

    kind = "starved"
    group = Group.DEPTH
    standing = Standing(80, harm=Harm.STALL)
    example = """
         model = nn.ModuleDict({"gate": nn.Linear(16, 1), "expert": model})

         def loss_at(step):
             gate = model["gate"](x).sigmoid()
        -    gate = gate / (gate + 1e-6)
             return F.cross_entropy(gate * model["expert"](x), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        steps = layer_profiles(case, spread(case.recorded, limit.STEPS_FITTED))
        ratios: dict[str, list[float]] = {}
        towers = chains(case, steps[0][1]) if steps and case.feeders else []
        for _, norms in steps:
            typical = typical_norms(norms, towers)
            for name, norm in norms.items():
                if norm < limit.STARVED * typical[name]:
                    ratios.setdefault(name, []).append(norm / typical[name])
        names = [name for name in ratios if 2 * len(ratios[name]) > len(steps)]
        if names:
            yield Claim(
                f"The output gradient of {listed(names)} is only "
                f"{size(median(ratios[names[0]]))} of a typical layer's, at most "
                "steps. So the loss hardly depends on that output.",
                "Look at the code that reads it: for a tiny factor, a saturated softmax, or "
                "a value that cancels, as when it is divided by itself or added to every "
                "input of a softmax.",
                names,
                is_problem=False,
            )


def typical_norms(norms: Profile, towers: list[list[str]]) -> Profile:
    """What each layer is held against: its own tower, or else the whole model."""
    typical = dict.fromkeys(norms, median(norms.values()))
    for tower in towers:
        known = [norms[name] for name in tower if name in norms]
        if len(known) > 2:
            typical |= dict.fromkeys(tower, median(known))
    return typical
