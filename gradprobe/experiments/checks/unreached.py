"""Does each trainable parameter get a gradient? If not, does the loss depend on it?"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...data import Finding
from ...data.phrases import listed
from .harness.probe import UNREPEATABLE
from .harness.subject import Subject, noise_like
from .harness.wording import CannotTell, finding

QUESTION = "whether each parameter gets a gradient"
MOST_GROUPS = 8
#: A change of the loss by so many roundings is no change.
ROUNDINGS = 8


def run(subject: Subject) -> list[Finding]:
    subject.state.restore()
    before = subject.trainable()
    passes = subject.run(backward=True)
    after = subject.trainable()
    unreached = {
        name: parameter
        for name, parameter in before.items()
        if after.get(name) is parameter and not has_gradient(parameter)
    }
    if not unreached:
        return []
    never_reached = [name for name, each in unreached.items() if each.grad is None]
    rounding = ROUNDINGS * torch.finfo(passes.roots[0].dtype).eps * abs(passes.loss)

    def moves_loss(names: list[str]) -> bool:
        moved_loss = subject.run(moved([unreached[name] for name in names])).loss
        return not abs(moved_loss - passes.loss) <= rounding

    cut = []
    if moves_loss(list(unreached)):
        if moves_loss([]):
            raise CannotTell(UNREPEATABLE)
        groups = filter(moves_loss, grouped(list(unreached)))
        cut = [name for group in groups for name in group]
    unused = [name for name in never_reached if name not in cut]

    findings = []
    if cut:
        message = (
            f"The loss depends on {listed(cut)}, but no gradient gets there. Look for "
            "detach(), .data, no_grad, torch.tensor(x), round or argmax on the way "
            "to the loss. To freeze a part on purpose, call requires_grad_(False)."
        )
        findings.append(finding("cut", "problem", cut, message))
    if unused:
        message = (
            f"The loss does not depend on {listed(unused)}, which will not train. "
            "That is fine for a spare part of a pretrained model. Otherwise forward "
            "skips a layer, or drops its result."
        )
        findings.append(finding("unused", "note", unused, message))
    return findings


def has_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is not None and gradient.is_sparse:
        gradient = gradient.coalesce().values()
    return gradient is not None and bool(gradient.any())


@contextmanager
def moved(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Far enough to cross a step of ``round``. The next run puts them back."""
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.data.mul_(noise_like(parameter, generator).exp())
    yield


def grouped(names: list[str]) -> list[list[str]]:
    """As finely along the model's tree as a few forward passes allow."""
    best = [names]
    for depth in range(1, max(name.count(".") for name in names) + 2):
        groups: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            groups.setdefault(tuple(name.split(".")[:depth]), []).append(name)
        if len(groups) > MOST_GROUPS and depth > 1:
            break
        best = list(groups.values())
    return best
