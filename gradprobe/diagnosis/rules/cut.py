"""Trainable weights that no gradient reaches."""

from collections.abc import Iterator

from ...data import Status
from ...data.evidence.stops import Cut, DeadEnd
from ...data.phrases import count, joined, listed, place, quoted
from .. import thresholds as limit
from ..case import Case
from ..rule import Claim, Group, Rule, Standing

LEAVES_TORCH = "Compute the loss with torch operations alone, from the tensor itself."
#: The mend for each operation. Any other has no derivative.
MENDS = {
    "detach": "Remove the detach().",
    "data": "Remove the .data.",
    "no_grad": "That call runs with gradients off. Move it out of no_grad.",
    "checkpoint": "A reentrant checkpoint passes no gradient to the layers in it, unless "
    "one of its inputs needs a gradient. Pass use_reentrant=False.",
    "apply": "A custom Function passes gradients only to its arguments. Make the "
    "weights that it uses arguments too.",
    "numpy": LEAVES_TORCH,
    "item": LEAVES_TORCH,
    "tolist": LEAVES_TORCH,
    "tensor": "A new tensor has no history. Use the old one, or join several with "
    "torch.stack.",
}
NO_DERIVATIVE = (
    "That has no derivative. Use a smooth function, or a straight-through estimator."
)


class CutGraph(Rule):
    """Trainable layers run, but :doc:`no gradient reaches them
    </beginner/leaf_tensors_tutorial>`. Under ``watch`` the finding gives the line that cuts
    the graph: a ``detach``, ``.data``, a trip through NumPy, ``no_grad``, a reentrant
    checkpoint, or an operation with no derivative. If several lines cut it, it gives them all,
    since only you know which are meant. If the graph is whole and the loss leaves the layers'
    result out, it gives the line where they run. It is a note if the optimizer leaves the
    layers out too, as with a target network.
    """

    kind = "cut"
    group = Group.LEFT_OUT
    standing = Standing(31, {"no-update", "not-updated"})
    certain_after = limit.LOOP
    has_line = True
    example = """
         def loss_at(step):
             hidden = model[1](model[0](x))
        -    hidden = hidden.detach()
             return F.cross_entropy(model[2](hidden), y)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        lost = case.deprived(Status.CUT)
        left_out = case.not_optimized
        if meant := case.owners([name for name in lost if name in left_out]):
            yield Claim(
                f"No gradient reaches {parts(case, meant)}, and no optimizer holds those "
                "weights.",
                "They are frozen in effect. If you mean that, say so with "
                "requires_grad_(False).",
                meant,
                is_problem=False,
            )
        lost = [name for name in lost if name not in left_out]
        lost = [name for name in lost if not learns_by_derivative(case, name)]
        layers = case.owners([name for name in lost if not is_spare(case, name)])
        while cut := cut_before_loss(case, layers):
            behind = [name for name in layers if name in cut.names]
            layers = [name for name in layers if name not in cut.names]
            yield at_cut(case, behind, cut)
        for _, end in case.events(DeadEnd):
            if idle := [name for name in layers if name in end.names]:
                layers = [name for name in layers if name not in idle]
                yield at_dead_end(case, idle, end)
        if moving := updated_all_the_same(case, layers):
            layers = [name for name in layers if name not in moving]
            yield Claim(
                f"No backward pass that an update used reaches {parts(case, moving)}, yet "
                "the optimizer changes those weights.",
                "That is fine if your loop fills their .grad by hand. Otherwise only weight "
                "decay or momentum moves them.",
                moving,
                is_problem=False,
            )
        if layers:
            seen = f"No gradient reaches {parts(case, layers)}."
            yield Claim(seen, where_to_look(case, layers[-1]), layers, may_pass=True)


def updated_all_the_same(case: Case, layers: list[str]) -> list[str]:
    """Those whose weights move, though backward gave them not even a penalty's gradient."""
    unreached = [
        name
        for (kind, name), statuses in case.seen.items()
        if kind == "parameter" and statuses == {Status.CUT}
    ]
    updated = set(case.owners(case.moved(unreached, case.recent)))
    return [name for name in layers if name in updated]


def cut_before_loss(case: Case, layers: list[str]) -> Cut | None:
    """The surest cut after any of the layers. One that only serves logging is none."""
    wanted = set(layers)
    cuts = [
        cut
        for _, cut in case.events(Cut)
        if cut.feeds_loss is not False and wanted.intersection(cut.names)
    ]

    def sureness(cut: Cut) -> tuple[bool, bool, int]:
        return bool(cut.feeds_loss), bool(cut.line), len(wanted.intersection(cut.names))

    return max(cuts, key=sureness, default=None)


def at_cut(case: Case, layers: list[str], cut: Cut) -> Claim:
    seen = f"No gradient reaches {parts(case, layers)}. "
    mend = MENDS.get(cut.operation, NO_DERIVATIVE)
    if others := other_cuts(case, layers, cut):
        seen += f"The graph is cut in {len(others) + 1} places. One is {cut.operation}."
        advice = (
            f"It is also cut by {joined(others, 'and')}. Some of these may be meant, as "
            "for a target or a straight-through estimator. But one path from those "
            "layers to the loss must stay whole."
        )
    elif cut.feeds_loss:
        seen += f"The graph is cut by {cut.operation}."
        advice = f"{mend} To freeze those layers, call requires_grad_(False) instead."
    else:
        seen += f"What they compute leaves the graph through {cut.operation}."
        advice = (
            f"If the loss is made from that value, this is the cut. {mend} If it is only "
            "logged, the loss leaves those layers out."
        )
    return Claim(seen, advice, layers, line=cut.line, may_pass=not cut.feeds_loss)


def other_cuts(case: Case, layers: list[str], cut: Cut) -> list[str]:
    """Those on other lines that also lie between all of these layers and the loss."""
    phrases = [
        f"{other.operation}{place(other.line)}"
        for _, other in case.events(Cut)
        if other.feeds_loss and other.line and other.line != cut.line
        if set(layers) <= set(other.names)
    ]
    return list(dict.fromkeys(phrases))


def at_dead_end(case: Case, layers: list[str], end: DeadEnd) -> Claim:
    return Claim(
        f"No gradient reaches {parts(case, layers)}. The loss is not made from the "
        "result of this call.",
        "If those layers should learn, use their result in the loss. If not, remove the "
        "call, or freeze them with requires_grad_(False).",
        layers,
        line=end.line,
        may_pass=True,  # a later phase of training may add their term
    )


def where_to_look(case: Case, last: str) -> str:
    if not case.kinds_reached:
        return (
            "It reaches no layer at all. Check that backward() is called, and print the "
            "loss's grad_fn: if that is None, the loss was detached or made anew."
        )
    if "parameter" not in case.kinds_reached and not case.is_watched:
        return "Check that recorder.step() comes before zero_grad()."
    advice = (
        f"Follow the output of {quoted(last)} towards the loss, and print each result's "
        "grad_fn. The first None is the cut, as at a reentrant checkpoint whose inputs "
        "need no gradient. If there is none, the loss leaves that output out."
    )
    if not case.is_watched:
        advice += " gradprobe.watch(model) finds the line for you."
    return advice


def parts(case: Case, layers: list[str]) -> str:
    """The largest modules whose trainable layers are all among the given ones."""
    trainable = [
        name
        for (kind, name), statuses in case.seen.items()
        if kind == "parameter" and statuses - {Status.FROZEN}
    ]
    others = set(case.owners(trainable)).difference(layers)
    shared = {module for name in others for module in modules_above(name)}
    largest = [
        next((module for module in modules_above(name) if module not in shared), name)
        for name in layers
    ]
    if len(set(largest)) == len(layers):
        return listed(layers)
    return f"{listed(largest)} ({count(len(layers), 'layer')})"


def modules_above(layer: str) -> list[str]:
    """From the outermost, down to the layer itself."""
    pieces = layer.split(".")
    return [".".join(pieces[:depth]) for depth in range(1, len(pieces) + 1)]


def learns_by_derivative(case: Case, parameter: str) -> bool:
    """A loss on the model's derivative trains the last weight, and skips its output."""
    outputs = [
        statuses for (kind, _), statuses in case.seen.items() if kind == "output"
    ]
    if not outputs or Status.OK not in outputs[0]:
        return False
    layer = case.owner(parameter)
    return any(
        kind == "parameter" and Status.OK in statuses and case.owner(name) == layer
        for (kind, name), statuses in case.seen.items()
    )


def is_left_over_by_library(case: Case, parameter: str) -> bool:
    """A library's model computes all that it offers, whatever the task reads."""
    owner = case.facts.parameters[parameter].owner
    ends = [end for _, end in case.events(DeadEnd) if end.line.in_library]
    if any(owner in end.names for end in ends):
        return cut_before_loss(case, [owner]) is None
    poolers = [name for outline in case.outlines for name in outline.poolers]
    return any(parameter.startswith(f"{name}.") for name in poolers)


def is_spare(case: Case, parameter: str) -> bool:
    """Whether it has no gradient though nothing shows that its layer is cut off."""
    if "parameter" not in case.kinds_reached:
        return False
    known = case.facts.parameters.get(parameter)
    if known is None:
        return False
    if is_left_over_by_library(case, parameter):
        return True
    if ("output", known.owner) in case.seen:
        return Status.CUT not in case.seen["output", known.owner] or any(
            status.has_norm for status in case.seen["output", known.owner]
        )
    # A container's own parameter, such as a mask token. With include=, any may be one.
    prefix = f"{known.owner}." if known.owner else ""
    return any(
        name.startswith(prefix) and Status.OK in statuses
        for (_, name), statuses in case.seen.items()
    )


class Unused(Rule):
    """Always a note. A trainable layer is never called, or a single parameter gets no gradient
    while the layers around it do, or a library's model computes a result that your loss does
    not use. Pretrained models often have such parts: a mask token, or an encoder's pooler.
    """

    kind = "unused"
    group = Group.LEFT_OUT
    standing = Standing(92)
    example = """
         model[0].spare = nn.Parameter(torch.ones(16))
        +model[0].spare.requires_grad_(False)
    """

    def check(self, case: Case) -> Iterator[Claim]:
        left_out = case.not_optimized
        lost = [name for name in case.deprived(Status.CUT) if name not in left_out]
        if spare := [name for name in lost if is_spare(case, name)]:
            yield Claim(
                f"No gradient reaches {listed(spare)}, though the layers around get theirs.",
                "That is harmless for a part that your task does not use, as pretrained models "
                "often have. If it should learn, check that forward uses it, and not through "
                ".data, item() or a new tensor.",
                spare,
                is_problem=False,
            )
        never_called = [
            key.name
            for key, column in zip(case.keys, case.statuses.T)
            if key.kind == "parameter"
            and not case.seen[key[:2]]
            and (column == Status.NEVER_CALLED).all()
        ]
        if layers := case.owners(never_called):
            yield Claim(
                f"No recorded step calls {listed(layers)}, whose weights are trainable.",
                "If you expect them to learn, check that forward calls them.",
                layers,
                is_problem=False,
            )
