"""Is the output still random in ``eval()``?"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from ...data import Finding
from ..chance import RandomState, advance
from .harness.probe import Probe, confirmed
from .harness.subject import Subject
from .harness.tracing import Key, Trace
from .harness.wording import IN_LIBRARY, CannotTell, finding, is_in_library

QUESTION = "whether the output is random in eval()"
#: A coin that drops a whole layer may fall the same way several times.
MOST_TRIES = 16
GAUSSIAN = ("randn", "randn_like", "normal")
CHOICES = ("multinomial", "gumbel_softmax")
ADVICE = (
    "Draw random numbers only if self.training. F.dropout needs "
    "training=self.training, scaled_dot_product_attention needs dropout_p=0, and "
    "eval() misses a layer that is made in forward or kept in a plain list."
)


@dataclass
class Noise:
    trace: Trace
    origin: Key | None


def run(subject: Subject) -> list[Finding]:
    quick = Probe(subject, functools.partial(in_eval, subject))
    noise = confirmed(quick, find_noise)
    if noise is None:
        return []
    seen = "After model.eval(), the same input still gives different outputs."
    if noise.origin is None:
        return [finding("random-in-eval", "problem", [], seen)]
    origin = noise.trace.operations[noise.origin]
    seen += f" They first differ in {origin.place(subject.model)}."
    purpose = likely_purpose(noise.trace, noise.origin)
    severity = "note" if purpose else "problem"
    seen += f" {purpose or ADVICE}"
    return [finding("random-in-eval", severity, origin.names, seen, line=origin.line)]


def likely_purpose(trace: Trace, noise: Key) -> str:
    origin = trace.operations[noise]
    if origin.name in GAUSSIAN and has_learned_scale(trace, noise):
        return "The noise has a learned scale, as in a VAE, which samples on purpose."
    if origin.name in CHOICES:
        return "It draws one of the model's own choices, as a policy does on purpose."
    if is_in_library(origin.line):
        return f"{IN_LIBRARY} Check the settings that you gave it."
    return ""


@contextmanager
def in_eval(subject: Subject) -> Iterator[None]:
    subject.model.eval()
    # Or a step that begins with model.train() would undo that.
    vars(subject.model)["train"] = lambda mode=True: subject.model
    yield


def find_noise(probe: Probe) -> Noise | None:
    probe.require_repeatable()
    subject = probe.subject
    inputs_seen: list[Tensor] = []
    states_seen: list[RandomState] = []

    def with_other_numbers(draws: int, inputs: list[Tensor]) -> list[Tensor]:
        inputs_seen.append(inputs[0].detach())
        for _ in range(draws):
            advance(subject.generators)
        states_seen.append(RandomState(subject.generators))
        return inputs

    for draws in range(1, MOST_TRIES + 1):
        effects = probe.effects(functools.partial(with_other_numbers, draws))
        if not is_same(inputs_seen[-1], probe.inputs[0]):
            raise CannotTell("the step's input changes each time. Use one fixed batch")
        for output in range(len(probe.shapes)):
            if effects.get(output):
                last = probe.output_keys[output]
                changed = {key for key, effect in effects.items() if effect}
                origin = last and probe.trace.origin(last, changed.__contains__)
                return Noise(probe.trace, origin)
        if RandomState(subject.generators) == states_seen[-1]:
            break  # nothing was drawn
    return None


def is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.nan_to_num().equal(second.nan_to_num())


def has_learned_scale(trace: Trace, noise: Key) -> bool:
    carriers = {noise}
    for key, operation in trace.operations.items():
        if carriers.isdisjoint(operation.parents):
            continue
        if operation.requires_grad:
            return operation.name in ("mul", "addcmul", "matmul")
        carriers.add(key)
    return False
