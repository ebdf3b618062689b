"""Names the stage and the first place at which two sides part."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...data.comparison import Stage
from ...data.phrases import contrasted, factor_in_words, is_loss_scale, listed, quoted
from ...inspection.formats import is_inexact
from .distances import distance, norm
from .gaps import AGREE, DIFFER, Gap
from .gradients import Gradients
from .layers import PARTS, Layers
from .pairing import Pair, Pairing
from .tracing import Site

MEAN_OF_MEANS = (
    "With micro-batches, a mean of means is wrong unless their counts are equal."
)


@dataclass
class Place:
    stage: Stage | None
    names: list[str] = field(default_factory=list)
    seen: str = ""
    advice: str = ""
    #: Whether the two sides may only have drawn different random numbers.
    may_be_chance: bool = False


def place_in_weights(pairing: Pairing) -> Place | None:
    """Call it with the weights as they were given."""
    names = [pair.name for pair in pairing.parameters if holds_other_values(pair)]
    if not names:
        return None
    return Place(
        "weights",
        names,
        f"The models do not start from the same weights: {listed(names)}.",
        "Copy them with load_state_dict, and read what it reports as missing.",
    )


def holds_other_values(pair: Pair) -> bool:
    """Rounding to the coarser dtype does not count."""
    first, second = pair.tensors
    if first is second:
        return False
    if first.shape != second.shape:
        return True
    eps = max(map(eps_of, pair.tensors))
    return distance(first, second) > eps * norm(first)


def eps_of(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if is_inexact(tensor) else 0.0


@dataclass
class Search:
    """Goes through the stages in the order in which a step runs them."""

    pairing: Pairing
    gradients: Gradients
    layers: Layers
    #: The parameters whose gradients differ, each judged alone.
    parted: list[str]
    loss: Gap | None

    def first_place(self) -> Place:
        return (
            self.in_compiled_code()
            or self.in_amount_of_data()
            or self.going_forward()
            or self.in_loss()
            or self.going_backward()
            or self.in_parameters()
        )

    @property
    def loss_parts(self) -> bool:
        return self.loss is not None and self.loss.floors > PARTS

    @property
    def has_loss_scale(self) -> bool:
        """Whether one side scales its loss, and takes the scale out of ``.grad`` again."""
        first, second = self.gradients.losses[0]
        if not (first and second and is_loss_scale(second / first)):
            return False
        norms = self.gradients.whole.closest
        return norms.first / 10 < norms.second < 10 * norms.first

    def losses_in_words(self) -> str:
        first, second = self.gradients.losses[0]
        return "{} against {}".format(*contrasted(first or 0.0, second or 0.0))

    def in_compiled_code(self) -> Place | None:
        """The traced runs were eager. If that changed a gradient, the compiler did."""
        for side, moves in zip(self.gradients.sides, self.layers.eager_moves):
            gaps = self.gradients.gaps
            names = [name for name in gaps if moves[name] > DIFFER * gaps[name].floor]
            names = [name for name in reversed(names) if name in self.parted]
            if names:
                return Place(
                    "forward" if self.loss_parts else "backward",
                    names,
                    f"The {side.label}'s own gradient changes when compiled code runs "
                    f"eagerly, in {listed(names)}. Layers cannot be traced inside "
                    "compiled code.",
                    'Compile one part at a time to narrow it down. If backend="aot_eager" '
                    "agrees, the fault is in the generated kernels.",
                    may_be_chance=self.layers.first.has_drawn
                    and self.layers.second.has_drawn,
                )
        return None

    def in_amount_of_data(self) -> Place | None:
        """Counts alone could mislead, since the first dimension need not be the batch."""
        first, second = self.layers.first, self.layers.second
        if not self.layers.sites or first.examples == second.examples:
            return None
        entrance = self.layers.sites[0]
        ours, theirs = self.layers.records(entrance)
        shapes = {shape[1:] for shape in ours.shapes | theirs.shapes}
        means = self.layers.gap(entrance, lambda record: record.values.mean)
        if entrance.output is not None or len(shapes) > 1 or means.floors <= PARTS:
            return None
        return Place(
            "data",
            seen=f"The model is given {first.examples:,} rows of input in the first, "
            f"and {second.examples:,} in the second.",
            advice="Check that the micro-batches cover the batch, each example once.",
        )

    def going_forward(self) -> Place | None:
        forward = self.layers.forward
        parted = [site for site in forward if site.output is not None and forward[site]]
        if not parted:
            return None
        place = self.at_output(parted[0])
        place.may_be_chance = self.layers.both_drew_before(parted[0])
        if not forward[list(forward)[-1]] and not self.loss_parts:
            place.seen += (
                " No difference is seen in the last output or the loss, so the two may "
                "only divide their work among the layers differently."
            )
        return place

    def at_output(self, site: Site) -> Place:
        name = site.layer
        layers = self.layers
        its_input = site._replace(output=None)
        if unseen := layers.unseen_before(site):
            return Place(
                "forward",
                [*unseen, name],
                f"Going forward, they have parted by the output of {quoted(name)}. The "
                f"layers from {quoted(unseen[0])} up to it could not be compared, since "
                "their outputs have other shapes on each side.",
                "To find the place, pad or pack both batches alike.",
            )
        seen = f"Going forward, they first part at the output of {quoted(name)}."
        if layers.forward.get(its_input):
            is_data = not layers.first.records[its_input].requires_grad
            if is_data and layers.forward.get(layers.sites[0]):
                return Place(
                    "data",
                    [name],
                    f"The models are given different inputs, as seen at {quoted(name)}.",
                    "Make the batch once, outside both steps.",
                )
            caller = self.caller_of(its_input)
            return Place(
                "forward",
                list(dict.fromkeys([name, caller or name])),
                f"{seen} Its input has parted already, but no layer's output before it.",
                f"Look at what {quoted(caller)} computes before it calls {quoted(name)}.",
            )
        if buffers := self.other_buffers(name):
            return Place(
                "weights",
                buffers,
                f"{seen} The models hold different values in {listed(buffers)}.",
                "Copy the buffers too, and read what load_state_dict reports as missing.",
            )
        return Place("forward", [name], seen, self.advice_on(site))

    def caller_of(self, site: Site) -> str:
        """The innermost layer that is running when this input is seen."""
        records = list(self.layers.first.records)
        earlier = records[: records.index(site)]
        ended = {(each.layer, each.call) for each in earlier if each.output is not None}
        running = [
            each.layer for each in earlier if (each.layer, each.call) not in ended
        ]
        return running[-1] if running else ""

    def other_buffers(self, name: str) -> list[str]:
        layer = self.pairing.layers[name][0]
        if uses_batch_statistics(layer):
            return []
        own = {id(buffer) for buffer in layer.buffers(recurse=False)}
        pairs = [pair for pair in self.pairing.buffers if id(pair.tensors[0]) in own]
        return [pair.name for pair in pairs if holds_other_values(pair)]

    def advice_on(self, site: Site) -> str:
        first, second = self.pairing.layers[site.layer]
        ours, theirs = self.layers.records(site)
        if first.training != second.training:
            return "It is in training mode on one side only. Call train() or eval() on both."
        if ours.follows_draw != theirs.follows_draw:
            label = "first" if ours.follows_draw else "second"
            return f"Only the {label} draws random numbers there. Is its dropout on?"
        if uses_batch_statistics(first) and ours.shapes != theirs.shapes:
            return (
                "It normalizes by the statistics of the batch, so micro-batches change "
                "its output. GroupNorm and LayerNorm do not, nor does eval mode."
            )
        if repr(first) != repr(second) and not list(first.children()):
            return f"It is {first!r} in the first, and {second!r} in the second."
        return "Compare that layer's code, its settings and its other arguments."

    def in_loss(self) -> Place | None:
        if not self.loss_parts or self.has_loss_scale:
            return None
        outputs = [site for site in self.layers.forward if site.output is not None]
        if not outputs:
            return Place(
                None,
                self.parted,
                f"The losses differ too: {self.losses_in_words()}. No layer's output "
                "could be compared, since their names or shapes do not match.",
                "To find the place, pad both batches alike and name the layers alike.",
                may_be_chance=self.layers.both_drew_before(None),
            )
        backward = self.layers.backward
        if backward and not backward[list(backward)[-1]] and any(backward.values()):
            return (
                None  # the losses differ by a term that is not where the gradients do
            )
        return Place(
            "loss",
            seen=f"The layers' outputs agree, but the losses do not: "
            f"{self.losses_in_words()}, summed over the backward passes.",
            advice="Compare the targets, the terms of the loss and what it is divided by. "
            + MEAN_OF_MEANS,
            may_be_chance=self.layers.both_drew_before(None),
        )

    def going_backward(self) -> Place | None:
        layers = self.layers
        lacks_gradient = self.gradients.missing_from(0) or self.gradients.missing_from(
            1
        )
        agreeing: list[Site] = []
        for site in reversed(layers.sites):
            if site.output is None:
                continue
            if lacks_gradient and layers.is_cut(site):
                return self.at_cut(site)
            if self.gradient_parts(site):
                return self.at_gradient(site, agreeing)
            if site in layers.backward:
                agreeing.append(site)
        return None

    def at_cut(self, site: Site) -> Place:
        layers = self.layers
        index = 1 if layers.records(site)[0].gradients.rows else 0
        # Layers that follow a detach and have no weights get no gradient either.
        with_graph = [
            each
            for each in layers.sites[: layers.sites.index(site) + 1]
            if each.output is not None and layers.records(each)[index].requires_grad
        ]
        if with_graph and layers.is_cut(with_graph[-1]):
            site = with_graph[-1]
        return Place(
            "backward",
            [site.layer],
            f"The forward passes agree. In the {self.gradients.sides[index].label}, no "
            f"gradient reaches the output of {quoted(site.layer)}.",
            "Look for detach(), no_grad or a frozen layer there, or a reentrant "
            "checkpoint whose input needs no gradient.",
        )

    def gradient_parts(self, site: Site) -> bool:
        if not self.layers.backward.get(site):
            return False
        factor = self.layers.gradient_gap(site).factor
        first, second = self.gradients.losses[0]
        if factor and first and second and self.has_loss_scale:
            return not math.isclose(factor, second / first, rel_tol=0.01)
        return True

    def at_gradient(self, site: Site, agreeing: list[Site]) -> Place:
        records = self.layers.first.records
        source = records[site].source or site
        producer = quoted(source.layer)
        passes = self.layers.first.backward_passes, self.layers.second.backward_passes
        if not agreeing and passes[0] != passes[1]:
            return Place(
                "loss",
                seen="The layers' outputs agree, and the losses are too close to tell "
                f"apart. But the loss hands another gradient to {producer}.",
                advice=f"Compare how the examples are weighted. {MEAN_OF_MEANS}",
            )
        if not agreeing:
            return Place(
                "backward",
                [source.layer],
                "No difference is seen in the forward passes. Going backward, they part "
                f"at once: at the output of {producer}, the nearest to the loss.",
                "Compare the loss function and its backward pass.",
            )
        readers = [
            later.layer
            for later in reversed(agreeing)
            if (its_input := records.get(later._replace(output=None)))
            and its_input.source == source
        ]
        seen = (
            "The forward passes agree. Going backward, they first part at the output "
            f"of {producer}"
        )
        if factor := self.layers.gradient_gap(site).factor:
            seen += f", where the second is {factor_in_words(factor)} the first"
        if not readers:
            return Place(
                "backward",
                [source.layer],
                f"{seen}.",
                f"Look at the backward pass of the code between {producer} and "
                f"{quoted(agreeing[-1].layer)}. torch.autograd.gradcheck tells which "
                "side is right.",
            )
        reader = quoted(readers[0])
        return Place(
            "backward",
            list(dict.fromkeys([readers[0], source.layer])),
            f"{seen}. That is the input of {reader}, at whose output they still agree.",
            f"Look at the backward pass of {reader}. torch.autograd.gradcheck tells "
            "which side is right.",
        )

    def in_parameters(self) -> Place:
        names = list(reversed(self.parted))
        if not any(site.output is not None for site in self.layers.backward):
            is_known = self.loss is not None and self.loss.floors <= AGREE
            return Place(
                "backward" if is_known else None,
                names,
                "No layer's gradient could be compared.",
            )
        return Place(
            "backward",
            names,
            "No difference is seen in any layer's output, or in the gradient there. Only "
            f"the gradients of {listed(names) or 'the parameters'} differ.",
            "Look at how those are computed, and at whatever changes .grad: a penalty, "
            "a hook, clipping, averaging over ranks, or zero_grad between micro-batches.",
        )


def uses_batch_statistics(layer: torch.nn.Module) -> bool:
    is_batch_norm = any("BatchNorm" in kind.__name__ for kind in type(layer).__mro__)
    return is_batch_norm and layer.training
