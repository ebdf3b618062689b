"""The cost of recording: whole runs, from entering the block to leaving it.

Each way trains in a process of its own, on one thread. They take turns every few steps,
so that a machine whose speed drifts slows them all alike.
"""

import ctypes
import gc
import multiprocessing
import os
import platform
import random
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sphinx_gallery.py_source_parser import split_code_and_text_blocks
from torch import Tensor, nn
from torchmortem import Autopsy

import gradprobe

from . import models

FLAGSHIP = (
    Path(__file__).parents[1] / "advanced_source/visualizing_gradients_tutorial.py"
)
ROUNDS = 3
#: From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


class Calls(NamedTuple):
    """What a way asks the training loop to call."""

    after_backward: Callable[[], object] = lambda: None
    after_update: Callable[[Tensor], object] = lambda loss: None


def bare(model: nn.Module, optimizer: Any) -> Iterator[Calls]:
    yield Calls()


def floor(model: nn.Module, optimizer: Any) -> Iterator[Calls]:
    """The least that hooks can do: a float32 norm of each output and each parameter."""
    norms: list[Tensor] = []
    parameters: list[Any] = list(model.parameters())

    def attach(module: nn.Module, args: object, output: Tensor) -> None:
        output.register_hook(lambda grad: norms.append(torch.linalg.vector_norm(grad)))

    def read() -> None:
        norms.extend(torch._foreach_norm([each.grad for each in parameters]))
        torch.stack(norms).tolist()
        norms.clear()

    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(attach)
    yield Calls(after_backward=read)


def recorder(model: nn.Module, optimizer: Any) -> Iterator[Calls]:
    with gradprobe.Recorder(model, optimizer=optimizer) as each:
        yield Calls(after_backward=each.step)


def watch(model: nn.Module, optimizer: Any, every: int = 1) -> Iterator[Calls]:
    with gradprobe.watch(model, every=every):
        yield Calls()


def pasted_cell(model: nn.Module, optimizer: Any) -> Iterator[Calls]:
    """The flagship's own cell. It records no parameters."""
    _, blocks = split_code_and_text_blocks(FLAGSHIP)
    (cell,) = (b.content for b in blocks if "def record_gradient_norms" in b.content)
    names: dict[str, Any] = {}
    exec(cell, names)
    with names["record_gradient_norms"](model):
        yield Calls()


def torchmortem(model: nn.Module, optimizer: Any) -> Iterator[Calls]:
    with Autopsy(model, optimizer=optimizer) as autopsy:
        yield Calls(after_update=lambda loss: autopsy.step(loss=loss.item()))


WAYS: dict[str, Callable[..., Iterator[Calls]]] = {
    "bare": bare,
    "bare again": bare,  # shows the benchmark's own noise
    "floor": floor,
    "Recorder": recorder,
    "watch": watch,
    "watch(every=20)": partial(watch, every=20),
    "the pasted cell": pasted_cell,
    "torchmortem": torchmortem,
}


def training(workload: models.Workload, way: Callable, steps: int) -> Iterator[None]:
    """Pauses after each step but the last, after which it leaves the block."""
    model, loss_of = workload
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with contextmanager(way)(model, optimizer) as calls:
        for step in range(steps):
            if step:
                yield
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            calls.after_backward()
            optimizer.step()
            calls.after_update(loss)


def keep_freed_memory() -> None:
    """Or glibc returns it at each step, and some processes pay more for that by chance."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows


def warm_up(workload: models.Workload) -> None:
    """Imports what is imported on first use. After a fork, it copies the shared pages."""
    list(training(workload, watch, 2))


def take_turns(
    workload: models.Workload, run: Iterator[None], steps_a_turn: int, pipe: Connection
) -> None:
    """Answer each request with the time of one turn, or with why the way fails."""
    warm_up(workload)
    pipe.send("ready")
    while pipe.recv():
        start = time.process_time()
        try:
            for _ in range(steps_a_turn):
                next(run, None)
        except Exception as error:
            pipe.send(repr(error)[:70])
        else:
            pipe.send(time.process_time() - start)


def run_times(
    workload: models.Workload, steps: int, steps_a_turn: int
) -> tuple[dict[str, float], dict[str, str]]:
    """The seconds of one whole run for each way, and the errors of those that fail."""
    context = multiprocessing.get_context("fork")
    pipes = {}
    for name, way in WAYS.items():
        pipes[name], their_end = context.Pipe()
        arguments = workload, training(workload, way, steps), steps_a_turn, their_end
        context.Process(target=take_turns, args=arguments, daemon=True).start()
        pipes[name].recv()
    seconds = dict.fromkeys(WAYS, 0.0)
    errors = {}
    for _ in range(steps // steps_a_turn):
        for name in random.sample(list(seconds), len(seconds)):
            pipes[name].send(True)
            answer = pipes[name].recv()
            if isinstance(answer, str):
                errors[name] = answer
                del seconds[name]
            else:
                seconds[name] += answer
    for pipe in pipes.values():
        pipe.send(False)
    return seconds, errors


def print_ratios(workload: models.Workload, steps: int, steps_a_turn: int) -> None:
    warm_up(workload)
    gc.freeze()  # or each process would copy the others' memory in its first collection
    rounds = [run_times(workload, steps, steps_a_turn) for _ in range(ROUNDS)]
    seconds, errors = rounds[0]
    print(f"  {steps} bare steps take {seconds['bare']:.1f} s")
    pairs = [(name, "bare") for name in seconds if name != "bare"]
    for name, other in [*pairs, ("Recorder", "floor")]:
        ratios = [each[name] / each[other] for each, _ in rounds]
        print(
            f"  {name:<18}{statistics.median(ratios):6.3f} × {other:<6}"
            f"({min(ratios):.3f} to {max(ratios):.3f})"
        )
    for name, error in errors.items():
        print(f"  {name:<18}fails: {error}")


def peak_memory(workload: models.Workload, way: Callable) -> int:
    """The most bytes of tensors alive at once, over two steps."""
    workload[0].zero_grad()
    gc.collect()  # or older garbage would be subtracted
    with torch.profiler.profile(profile_memory=True) as profile:
        list(training(workload, way, 2))
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"
    )
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def bytes_a_row(steps: int = 200) -> float:
    model, loss_of = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tracemalloc.start()
    with gradprobe.watch(model) as watcher:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    rows = len(watcher.history.rows())
    gc.collect()
    with_history, _ = tracemalloc.get_traced_memory()
    del watcher
    gc.collect()
    without, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (with_history - without) / rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler is chatty
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    for make, steps, steps_a_turn in [
        (models.mlp, 500, 10),
        (models.resnet, 200, 1),
        (models.gpt2, 60, 1),
    ]:
        print(make.__name__, flush=True)
        print_ratios(make(), steps, steps_a_turn)
    for make in (models.mlp, models.resnet, models.gpt2):
        extra = peak_memory(make(), watch) / peak_memory(make(), bare) - 1
        print(f"{make.__name__}: watch adds {extra:.1%} to the peak memory")
    print(f"A history from watch takes {bytes_a_row():.0f} bytes a row")
