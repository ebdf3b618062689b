"""Saves, compares and advances the random generators that a step may draw from."""

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from .holdings import holdings_of

GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
)


def generators_of(model: nn.Module) -> list[Any]:
    """The global ones and the model's own."""
    return global_generators(model) + generators_among(holdings_of(model))


def global_generators(model: nn.Module) -> list[Any]:
    """Each accelerator that the model is on stands for its own."""
    tensors = [*model.parameters(), *model.buffers()]
    devices = dict.fromkeys(each.device for each in tensors)
    return [random, np.random, torch.default_generator, *filter(has_generator, devices)]


def generators_among(values: list[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, GENERATORS)]


def has_generator(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "get_rng_state")


class RandomState:
    def __init__(self, generators: Iterable[Any]) -> None:
        self.generators = [
            each
            for each in generators
            if not isinstance(each, random.SystemRandom)  # it has no state
        ]
        self.states = list(map(state_of, self.generators))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self.states):
            set_state(generator, state)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RandomState):
            return False
        # A state is a nesting of tuples, dicts and arrays, which == cannot compare.
        return pickle.dumps(self.states) == pickle.dumps(other.states)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator).numpy()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.device):
        backend = torch.get_device_module(generator)
        backend.set_rng_state(torch.from_numpy(state), generator)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def advance(generators: Iterable[Any]) -> None:
    """Draw from each. Seeding would also reach devices that are not put back."""
    for generator in generators:
        if isinstance(generator, torch.device):
            torch.rand(1, device=generator)
        elif isinstance(generator, torch.Generator):
            torch.rand(1, generator=generator, device=generator.device)
        else:
            generator.random()
