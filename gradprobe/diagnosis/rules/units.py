"""Units that are dead, saturated or all alike, and inputs that are far out of scale."""

from collections.abc import Iterator

import numpy as np

from ...data import Key, Status
from ...data.evidence.graph import Saturation
from ...data.evidence.layers import Alike, InputSize
from ...data.phrases import listed, quoted, share, size
from .. import thresholds as limit
from ..case import Case, spread
from ..rule import FADING, WRECK, Claim, Group, Harm, Rule, Standing

RECTIFIERS = {"ReLU", "ReLU6"}
NORMALIZERS = {"_NormBase", "GroupNorm", "LayerNorm", "RMSNorm"}


class InputScale(Rule):
    """*Needs watch.* The data that enters a layer with weights is typically over 30, or never
    reaches 0.005. It is a note if a normalization layer comes next, or if the loss falls and
    no other problem follows.
    """

    kind = "input-scale"
    group = Group.DEPTH
    standing = Standing(50, {"exploding", "large-updates", *WRECK})
    example = """
         x = 500 + 100 * x
        +x = (x - x.mean(0)) / x.std(0)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        sizes: dict[str, list[tuple[float, float]]] = {}
        for _, event in case.events(InputSize):
            sizes.setdefault(event.names[0], []).append((event.rms, event.peak))
        for layer, looks in sizes.items():
            rms = min(rms for rms, _ in looks)
            peak = max(peak for _, peak in looks)
            if rms > limit.LARGE_INPUT:
                seen = f"a typical size of {size(rms)}, and reaches {size(peak)}"
            elif 0 < peak < limit.SMALL_INPUT:
                seen = f"no value larger than {size(peak)}"
            else:
                continue
            yield Claim(
                f"The data that enters {quoted(layer)} has {seen}. Initial weights and "
                "learning rates are made for a size of about 1.",
                "Standardize each feature: subtract its mean, and divide by its standard "
                "deviation.",
                [layer],
                case.events(InputSize)[0][0].number,
                is_problem=not is_normalized_next(case, layer),
                is_harmless_alone=case.is_learning,
            )
            return


def outputs(case: Case) -> list[Key]:
    return [key for key in case.keys if key.kind == "output"]


def is_normalized_next(case: Case, layer: str) -> bool:
    """The graph lists only layers with parameters, so the next call counts too."""
    readers = [name for name, read in case.feeders.items() if layer in read]
    names = [key.name for key in outputs(case)]
    following = names[names.index(layer) + 1 :][:1] if layer in names else []
    readers += [name for name in following if name not in case.feeders]
    return any(NORMALIZERS & set(case.facts.classes(name)) for name in readers)


class AlikeUnits(Rule):
    """*Needs watch.* All units of a hidden layer have the same weights, and still do after
    several updates. They get the same gradients, so they never part.
    """

    kind = "alike"
    group = Group.DEPTH
    standing = Standing(51, {"exploding", "large-updates", *WRECK})
    example = """
         for linear in model[0], model[2]:
        -    nn.init.constant_(linear.weight, 0.1)
        +    nn.init.normal_(linear.weight, std=0.1)
             nn.init.zeros_(linear.bias)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        looks = case.events(Alike)
        # Units that begin alike may part at the first updates, if they feed unlike ones.
        if len(looks) < limit.LOOP or not (names := looks[-1][1].names):
            return
        if hidden := [name for name in names if name not in case.heads]:
            yield Claim(
                f"In {listed(hidden)}, all units have the same weights, and still do at step "
                f"{looks[-1][0].number}. They get the same gradient too, so each layer acts "
                "as one unit.",
                "Initialize them at random, and not to one constant.",
                hidden,
            )


class DeadUnits(Rule):
    """*Needs watch.* Nine tenths of a ReLU layer's units are :term:`dead <dead unit>`, or
    three quarters if many died during the run. It is a note where a model is that sparse
    throughout, as a pretrained transformer can be on a small batch.
    """

    kind = "dead-units"
    group = Group.DEPTH
    standing = Standing(70, {"underflow", *FADING}, Harm.WRECK, "the dead units")
    example = """
        -nn.init.constant_(model[0].bias, -5)
        +nn.init.zeros_(model[0].bias)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        feeders = rectified_layers(case)
        if not feeders or not case.recent:
            return
        keys = list(feeders)
        steps = spread(case.recorded, 4 * limit.STEPS_FITTED)
        shares = case.matrix("dead", keys, steps)
        lately = np.fmin.reduce(
            case.matrix("dead", keys, case.recent[-limit.FIRST_STEPS :])
        )
        died = (lately >= limit.DIED) & (lately - shares[0] >= limit.DEAD_RISE)
        places = np.flatnonzero((lately >= limit.DEAD) | died)
        if not len(places):
            return
        # Later layers are fed by the first, so the first of the worst is where to look.
        worst = int(places[np.argmax(lately[places] >= lately[places].max() - 0.02)])
        layer = feeders[keys[worst]]
        since = steps[
            int(np.argmax(shares[:, worst] >= min(limit.DIED, lately[worst])))
        ]
        is_measured = is_rectifier(case, keys[worst]) or shares_shut(case, layer)
        if not (is_measured or died[worst]):
            yield maybe_dead(layer, lately[worst], since.number)
            return
        seen = (
            f"From step {since.number} on, {share(lately[worst])} of the units of "
            f"{quoted(layer)} are dead: the ReLU after them gives 0 for every example, and "
            "passes no gradient back."
        )
        others = [
            feeders[keys[place]] for place in places if feeders[keys[place]] != layer
        ]
        if others:
            seen += f" Most are dead in {listed(others)} too."
        if died[worst]:
            seen += f" At the start, {shares[0, worst]:.0%} were."
            advice = (
                "Run again at a tenth of the learning rate. If they then live, large "
                "updates had pushed them below 0."
            )
        else:
            advice = (
                "Their inputs start below 0. Check how that layer's bias is initialized, "
                "and whether its input is centred."
            )
        # A trained network may be this sparse on a small batch, and learn all the same.
        is_problem = bool(lately[worst] >= 1 or (died[worst] and case.is_stalled))
        is_problem |= bool(
            lately[worst] >= limit.DEAD and not is_sparse_throughout(shares[0])
        )
        yield Claim(seen, advice, [layer, *others], since.number, is_problem)


def maybe_dead(layer: str, amount: float, step: int) -> Claim:
    """A checkpoint, or an old torch, hides the output of a plain relu."""
    return Claim(
        f"From step {step} on, {share(amount)} of the units of {quoted(layer)} get no "
        "gradient. The ReLU after them may give 0 for every example, or later code may "
        "drop them on purpose. Its output could not be read.",
        "Print the share of zeros in that ReLU's output.",
        [layer],
        step,
        is_problem=False,
    )


def is_sparse_throughout(shares: np.ndarray) -> bool:
    """As in a pretrained transformer, whose many ReLU layers are all mostly silent."""
    known = shares[np.isfinite(shares)]
    return len(known) >= 4 and 0.5 < np.median(known) < 0.99


def rectified_layers(case: Case) -> dict[Key, str]:
    """The rows that count a ReLU's dead units, each with the layer that feeds it."""
    found = {}
    rows = outputs(case)
    all_zero = case.owners(list(filter(case.facts.is_weight, case.facts.all_zero)))
    feeder = None
    for key, following in zip(rows, [*rows[1:], None]):
        if key.name in case.layers_with_parameters:
            feeder = key.name
        if feeder is None or feeder in all_zero:
            continue
        if is_rectifier(case, key):
            found[key] = feeder
        elif key.name == feeder and "relu" in case.operations_after(key.name):
            is_counted_next = following is not None and is_rectifier(case, following)
            # A head's relu is a hinge loss's, which is meant to fall silent.
            is_hidden = key.name not in case.heads
            if is_counted_next or is_mostly_open(case, key.name):
                continue
            if is_hidden and next_passes_gradient(case, key, all_zero):
                found[key] = feeder
    return found


def is_mostly_open(case: Case, layer: str) -> bool:
    """Then its units lose their gradient further on, as to a top-k, and are not dead."""
    shut = shares_shut(case, layer)
    return bool(shut) and shut[-1] < limit.DIED


def shares_shut(case: Case, layer: str) -> list[float]:
    """At each look, the share of zeros in the output of the plain relu after a layer."""
    return [
        event.share
        for _, event in case.events(Saturation)
        if event.names == [layer] and event.function == "relu"
    ]


def next_passes_gradient(case: Case, key: Key, all_zero: list[str]) -> bool:
    """A plain relu's units are told by their gradient, which a later layer can silence."""
    rows = outputs(case)
    for later in rows[rows.index(key) + 1 :]:
        if later.name in case.layers_with_parameters:
            has_gradient = Status.OK in case.seen_lately["output", later.name]
            return has_gradient and later.name not in all_zero
    return False


def is_rectifier(case: Case, key: Key) -> bool:
    return bool(RECTIFIERS & set(case.facts.classes(key.name)))


class Saturated(Rule):
    """*Needs watch.* Most values of a tanh or a sigmoid that follows a layer are :term:`at its
    flat ends <saturation>`. Units that settle there while the loss falls are exempt.
    """

    kind = "saturated"
    group = Group.DEPTH
    standing = Standing(71, {"underflow", *FADING}, Harm.WRECK, "the saturated units")
    example = """
         model[1] = nn.Tanh()
        -nn.init.normal_(model[0].weight, std=5)
        +nn.init.xavier_normal_(model[0].weight)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        events = [
            (step, event)
            for step, event in case.events(Saturation)
            if event.function != "relu"
        ]
        worst: dict[str, tuple[int, float, str]] = {}
        for step, event in events:
            layer = event.names[0]
            amount = event.share
            is_start = step is events[0][0]
            # Confident answers, and units that settle at their ends, come with learning.
            may_be_learned = not is_start and (layer in case.heads or case.is_learning)
            if amount >= limit.SATURATED and not may_be_learned:
                worst.setdefault(layer, (step.number, amount, event.function))
        if not worst:
            return
        layer, (number, amount, function) = next(iter(worst.items()))
        if number == events[0][0].number:
            advice = (
                "That layer's output is too large from the start. Check the size of its "
                "input, and then of its initial weights and bias."
            )
        else:
            advice = (
                "That layer's output has grown too large. Run again at a tenth of the "
                "learning rate, and see whether it still does."
            )
        seen = (
            f"At step {number}, {share(amount)} of the values of the {function} after "
            f"{quoted(layer)} are at its flat ends, where next to no gradient passes."
        )
        if len(worst) > 1:
            seen += f" It is much the same after {listed(list(worst)[1:])}."
        # A trained classifier is rightly sure of its answers, and then its loss is low.
        first_loss = case.steps[0].loss
        is_sure = (
            set(worst) <= case.heads and first_loss is not None and first_loss < 0.2
        )
        if not is_sure:
            is_problem = number == events[0][0].number or case.is_stalled
            yield Claim(seen, advice, list(worst), number, is_problem)
