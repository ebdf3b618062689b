"""The model and step under test, ready to be run many times from one state."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....inspection.formats import is_inexact
from ...chance import generators_of
from ...state import preserved
from .float64 import WIDER, in_float64, widen
from .survey import Survey, Use
from .wrapping import Passes, StopStep, around_forwards

Step = Callable[[Any], object]
#: A parameter that is all zeros hides the branch behind it, until training moves it.
SIZE_IN_PLACE_OF_ZERO = 0.02


@contextmanager
def under_test(
    model: nn.Module, step: Step, batch_dim: int | None = None
) -> Iterator["Subject"]:
    # Their wrappers would wait for other ranks, which may run other experiments.
    while isinstance(model, DataParallel | DistributedDataParallel):
        model = model.module
    with ExitStack() as cleanup:
        cleanup.enter_context(preserved(model))
        cleanup.enter_context(torch.enable_grad())
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        cleanup.enter_context(warnings.catch_warnings(action="ignore"))
        cleanup.enter_context(register_optimizer_step_pre_hook(refuse_update))
        # Autocast would keep its copies of weights that an experiment has moved.
        was_caching = torch.is_autocast_cache_enabled()
        cleanup.callback(torch.set_autocast_cache_enabled, was_caching)
        torch.set_autocast_cache_enabled(False)
        yield Subject(model, step, batch_dim, cleanup)


def refuse_update(*details: object) -> None:
    raise ValueError(
        "step must not update the weights. Leave optimizer.step() out of it."
    )


class Subject:
    def __init__(
        self, model: nn.Module, step: Step, batch_dim: int | None, cleanup: ExitStack
    ) -> None:
        self.model = model
        self.step = step
        self.batch_dim = batch_dim
        self.registered_at_first = set(model.parameters())
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()  # or it waits for the other ranks

        self.survey = survey = Survey(model, cleanup)
        self.passes = Passes(to_run=math.inf, stop_after=None)
        #: The parameters that the model's forward used, in two steps in a row.
        self.first_uses = self.take_survey()
        self.backward_count = self.passes.count
        self.first_loss = self.passes.loss
        if not self.backward_count:
            raise ValueError(
                "step never called backward(). It should end in loss.backward()."
            )
        #: Whether the step reads ``.grad`` between its passes, as adversarial training does.
        self.is_staged = survey.is_staged
        self.passes = self.new_passes(backward=False)
        self.second_uses = self.take_survey()
        axes = max((each.ndim for each in survey.inputs), default=0)
        if batch_dim is not None and axes and not -axes <= batch_dim < axes:
            raise ValueError(
                f"batch_dim is {batch_dim}, but the input has {axes} axes."
            )

        # Experiments start from here, where caches are filled and late layers are built.
        self.wake_zero_weights()
        self.generators = generators_of(model) + survey.generators
        modules = model, *survey.other_modules
        self.state = cleanup.enter_context(
            preserved(*modules, generators=survey.generators)
        )

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.first_loss)

    def new_passes(self, backward: bool) -> Passes:
        """Without ``backward``, only those run that the step itself needs."""
        needed = self.backward_count - 1 if self.is_staged else 0
        return Passes(self.backward_count if backward else needed, self.backward_count)

    def take_survey(self) -> dict[Tensor, Use]:
        survey = self.survey
        survey.restore_inputs()
        survey.uses = {}
        with (
            register_module_forward_pre_hook(survey.meet_module),
            around_forwards(self.model, survey.around),
            suppress(StopStep),
            self.passes,
            survey,
        ):
            self.step(self.model)
        return survey.uses

    def wake_zero_weights(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for parameter in self.trainable().values():
            if not parameter.any():
                values = SIZE_IN_PLACE_OF_ZERO * noise_like(parameter, generator)
                parameter.data.copy_(values)

    def trainable(self) -> dict[str, nn.Parameter]:
        parameters = self.model.named_parameters()
        return {name: each for name, each in parameters if each.requires_grad}

    def run(
        self,
        *contexts: AbstractContextManager,
        backward: bool = False,
        float64: dict[str, Tensor] | None = None,
        before_backward: Callable[[], object] = lambda: None,
    ) -> Passes:
        """Run the step from the start, inside the contexts.

        ``float64`` holds stand-ins for some weights. The others get new ones, since the
        step may write to them. The real weights keep their format, since changing it
        would cut them off from DistributedDataParallel.
        """
        self.state.restore()
        self.survey.restore_inputs()
        self.passes = self.new_passes(backward)
        self.passes.before_backward = before_backward
        if float64 is None:
            self.run_inside(contexts)
            return self.passes
        buffers = {
            name: widen(buffer.detach())
            for name, buffer in self.model.named_buffers()
            if buffer.dtype in WIDER
        }
        weights = {
            name: nn.Parameter(widen(parameter.detach()), parameter.requires_grad)
            for name, parameter in self.model.named_parameters()
            if name not in float64 and is_inexact(parameter)
        }
        inside = [in_float64(self.model), *contexts]
        stand_ins = buffers | weights | float64
        call_with(self.model, stand_ins, lambda: self.run_inside(inside))
        return self.passes

    def run_inside(self, contexts: Iterable[AbstractContextManager]) -> None:
        with suppress(StopStep), self.passes, ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            self.step(self.model)


def call_with(
    model: nn.Module, tensors: dict[str, Tensor], function: Callable[[], Any]
) -> Any:
    """Call any function while these tensors stand in for the model's own."""
    named = {f"model.{name}": tensor for name, tensor in tensors.items()}
    return functional_call(Holder(model, function), named, ())


class Holder(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self) -> Any:
        return self.function()


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """From a generator of our own, so that the step's random numbers stay the same."""
    noise = torch.randn(
        tensor.shape, generator=generator, dtype=torch.float32, device="cpu"
    )
    return noise.to(tensor.device)
