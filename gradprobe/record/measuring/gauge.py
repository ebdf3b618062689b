"""Turns tensors into numbers: at once on the CPU, in one transfer from an accelerator."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .norms import FULL_PRECISION, LOW, chunks, elements, host_norm

# Norms on an accelerator are taken in batches of about this many elements.
DEVICE_CHUNK = 2**24
# Without asking the device, we cannot know if the squares will vanish or overflow. So
# each norm is taken three times: as it is, scaled up and scaled down.
SCALES = {torch.float32: (2.0**100, 2.0**-80), torch.float64: (2.0**500, 2.0**-530)}


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


@dataclass(slots=True)
class Reading:
    """A number that is final after the gauge's next ``fetch``."""

    value: float = 0.0


class Gauge:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # backward has a thread for each device
        self.batch: list[tuple[Reading, Tensor]] = []
        self.batch_size = 0
        self.results: list[tuple[Tensor, Callable[[np.ndarray], None]]] = []
        self.callbacks: list[Callable[[], None]] = []

    def norm(self, tensor: Tensor) -> Reading:
        tensor = elements(tensor)
        if on_host(tensor):
            return Reading(host_norm(tensor))
        # A copy, since the next operation may overwrite it before the batch is full.
        return self.add_to_batch(tensor, copy=True)

    def norms(self, tensors: list[Tensor]) -> list[Reading]:
        readings = []
        for tensor in map(elements, tensors):
            if on_host(tensor):
                readings.append(Reading(host_norm(tensor)))
            else:
                readings.append(self.add_to_batch(tensor, copy=False))
        self.measure_batch()
        return readings

    def quick_norms(self, tensors: list[Tensor]) -> list[Reading]:
        """On an accelerator, in one pass, with the limits of float32 squares."""
        if not tensors or on_host(tensors[0]):
            return self.norms(tensors)
        tensors = list(map(elements, tensors))
        kinds = {(tensor.device, tensor.dtype) for tensor in tensors}
        if len(kinds) != 1 or tensors[0].is_complex():
            return self.norms(tensors)
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        return self.numbers(torch.stack(_torch.foreach_norm(tensors, dtype=dtype)))

    def number(self, tensor: Tensor) -> Reading:
        """The one element of a tensor, as it is now."""
        tensor = elements(tensor)
        if on_host(tensor):
            return Reading(float(tensor.item().real))
        return self.numbers(tensor.clone())[0]

    def numbers(self, tensor: Tensor) -> list[Reading]:
        """The elements of a small tensor, which nobody changes afterwards."""
        readings = [Reading() for _ in range(tensor.numel())]

        def fill(values: np.ndarray) -> None:
            for reading, value in zip(readings, values.tolist()):
                reading.value = value

        self.send(tensor, fill)
        return readings

    def send(self, tensor: Tensor, receive: Callable[[np.ndarray], None]) -> None:
        """Have ``receive`` called with the flattened elements of a small tensor."""
        flat = elements(tensor).flatten()
        if flat.dtype not in FULL_PRECISION:
            flat = flat.real.float()
        if on_host(flat):
            receive(flat.numpy())
        else:
            self.results.append((flat, receive))

    def when_final(self, callback: Callable[[], None]) -> None:
        """Have ``callback`` called once all readings so far are final."""
        if self.batch or self.results:
            self.callbacks.append(callback)
        else:
            callback()

    def fetch(self) -> None:
        """Make all readings final. The host waits for the device once."""
        self.measure_batch()
        results, self.results = self.results, []
        if results:
            device = results[0][0].device
            parts = [part.to(device, non_blocking=True) for part, _ in results]
            values = torch.cat(parts).cpu().numpy()
            ends = np.cumsum([len(part) for part in parts])
            for (_, receive), piece in zip(results, np.split(values, ends)):
                receive(piece)
        while self.callbacks:
            self.callbacks.pop(0)()

    def drop_all(self) -> None:
        """Free the device's memory, once nobody will ask for the readings."""
        self.batch = []
        self.results = []

    def add_to_batch(self, tensor: Tensor, copy: bool) -> Reading:
        reading = Reading()
        copy = copy and tensor.dtype in FULL_PRECISION  # else chunks() converts it
        for chunk in chunks(tensor, DEVICE_CHUNK):
            with self.lock:
                self.batch.append((reading, chunk.clone() if copy else chunk))
                self.batch_size += chunk.numel()
                if self.batch_size >= DEVICE_CHUNK:
                    self.measure_batch()
        return reading

    def measure_batch(self) -> None:
        """If this fails the batch stays, or other meters' readings would be left at 0."""
        with self.lock:
            groups = defaultdict(list)
            for reading, chunk in self.batch:
                groups[chunk.device, chunk.dtype].append((reading, chunk))
            measured = [three_norms(group) for group in groups.values()]
            self.batch = []
            self.batch_size = 0
            for norms, receive in measured:
                self.send(norms, receive)


def three_norms(
    group: list[tuple[Reading, Tensor]],
) -> tuple[Tensor, Callable[[np.ndarray], None]]:
    readings = [reading for reading, _ in group]
    pieces = [chunk for _, chunk in group]
    scales = SCALES[pieces[0].dtype]
    norms = list(_torch.foreach_norm(pieces))
    for scale in scales:
        norms += _torch.foreach_norm(_torch.foreach_multiply(pieces, scale))
    return torch.stack(norms), partial(add_norms, readings, *scales)


def add_norms(
    readings: list[Reading], up: float, down: float, norms: np.ndarray
) -> None:
    """Of each chunk's three norms, trust the one that was in range."""
    triples = norms.reshape(3, -1).T.tolist()
    for reading, (plain, scaled_up, scaled_down) in zip(readings, triples):
        if plain <= LOW and math.isfinite(scaled_up):
            norm = scaled_up / up
        elif math.isfinite(plain):
            norm = plain
        else:
            norm = scaled_down / down
        reading.value = math.hypot(reading.value, norm)
