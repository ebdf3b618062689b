"""What ``Recorder`` and ``watch`` share: hooks that go on and off, and finished steps."""

import warnings
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from .. import __version__
from ..data import History, Key, Selection, Status, Step
from . import _torch
from .forward.calls import Calls, collect_calls
from .forward.capture import Capture
from .forward.layers import Tree
from .guard import Audience, Guard, warn
from .measuring.gauge import Gauge
from .measuring.gradient_norm import Gradient
from .measuring.samples import Movement
from .meters import Meter, Observed, all_meters
from .passes import BackwardPass, Request
from .patching.interception import INTERCEPTION
from .patching.module_hooks import MODULE_HOOKS
from .steps import joining, wrappers
from .steps.gradients import all_zero, gradients_of
from .steps.loop import Loop, Observer
from .steps.ranks import UNEVEN_INPUTS, Ranks
from .steps.rows import Rows

NO_BACKWARD = (
    "No backward pass reached the model in a recorded step. Run the forward pass and "
    "backward() inside the block (autograd.grad does not count), and check that the "
    "loss is not detached or wrapped in a new tensor."
)
LEFT_OVER = (
    "The model's .grad still held gradients from before the block, and the first "
    "step's parameter norms include them. Call zero_grad() before the block."
)
UNSYNCED = (
    "The ranks have different gradients for {name}, so they were not averaged and the "
    "copies of the model will drift apart. Call the DDP wrapper, not its .module, and "
    "run each step's last forward and backward pass outside no_sync(). The recorded "
    "parameter norms are the root mean square over the ranks."
)


@dataclass
class Measured:
    """One rank's step, with every reading final and unscaled."""

    backwards: list[BackwardPass]
    #: The parameters that have a gradient.
    norms: dict[str, Gradient]
    has_table: bool = True
    loss: float | None = None
    at_update: dict[str, Gradient] | None = None
    movements: dict[str, Movement] = field(default_factory=dict)


def check_arguments(model: object, every: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise ValueError(f"every must be a whole number, 1 or more, not {every!r}")


class Engine(Observer):
    """``is_watch`` has it measure everything, and find the scaler and DDP by itself."""

    def __init__(
        self, model: nn.Module, every: int, include: Selection, is_watch: bool
    ) -> None:
        check_arguments(model, every)
        _torch.require_all()
        self.every = int(every)
        self.step_number = 0
        self.is_open = False
        self.was_reached = False
        self.left_over: set[str] = set()

        self.history = History()
        facts = self.history.facts
        facts.recorded_by = "watch" if is_watch else "Recorder"
        facts.versions = {"torch": str(torch.__version__), "gradprobe": __version__}
        self.guard = Guard("all recording", self.stop_recording)

        model, group = wrappers.unwrap_or_refuse(model)
        self.ranks = Ranks(self.note_switched_off)
        if group is not None:
            self.ranks.sign_in(group)
        self.wrapper_finder = wrappers.WrapperFinder(
            model, self.ranks, self.guard, joins_ddp=is_watch
        )
        self.tree = Tree(model, include)
        self.gauge = Gauge()
        norms_guard = self.make_guard("the parameters' gradient norms")
        self.loop = Loop(self.tree, self.gauge, self.guard, norms_guard)
        self.loop.finds_scaler = is_watch
        self.meters: Audience[Meter] = Audience([])
        for meter in all_meters():
            if is_watch or meter.in_recorder:
                guard = self.make_guard(f"the meter for {meter.title()}")
                self.meters.members.append(meter(self.loop, facts, guard))
        layers_guard = self.make_guard("the layers' outputs and their gradients")
        self.capture = Capture(self.loop, self.meters, layers_guard)
        self.rows = Rows(self.tree, facts)

    # Faults

    def make_guard(self, measurement: str) -> Guard:
        return Guard(measurement, self.note_switched_off)

    def note_switched_off(self, measurement: str, reason: str) -> None:
        note = f"from step {self.step_number} on, after {reason}"
        self.history.facts.switched_off.setdefault(measurement, note)
        self.switch_off_dependents()

    def switch_off_dependents(self) -> None:
        failed = [meter for meter in self.meters.members if not meter.guard.is_on]
        for meter in self.meters.members:
            if any(isinstance(each, meter.needs) for each in failed):
                meter.guard.switch_off("a fault in a meter that it needs")

    def stop_recording(self, measurement: str, reason: str) -> None:
        """The optimizers' hooks stay until the block ends, since one may be running."""
        self.note_switched_off(measurement, reason)
        self.capture.guard.is_on = False
        self.gauge.drop_all()
        self.loop.drop_marks()
        self.ranks.leave()
        self.hook_modules(False)
        MODULE_HOOKS.leave(self.wrapper_finder)

    # Hooks on and off

    def open(self, steps: Observer) -> None:
        """``steps`` decides where steps end."""
        self.is_open = True
        self.loop.observers = Audience([self, *self.meters.members, steps])
        try:
            self.loop.open()
            INTERCEPTION.join(self.loop)
            UNEVEN_INPUTS.join(self.ranks)
            MODULE_HOOKS.join(self.wrapper_finder)
            self.hook_modules(True)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.is_open = False
        self.capture.guard.is_on = False  # a graph that we hooked may outlive the block
        try:
            MODULE_HOOKS.leave(self.wrapper_finder)
        finally:
            MODULE_HOOKS.leave(self.capture)
            INTERCEPTION.leave(self.loop)
            UNEVEN_INPUTS.leave(self.ranks)
        if not self.guard.is_in_forked_child:
            self.ranks.leave()
        for meter in self.meters.members:
            Guard(meter.guard.measurement, self.note_switched_off)(meter.stop)
        # Nor may that graph keep the model.
        self.tree.release()
        self.loop.release()
        self.wrapper_finder.release()

    def is_recorded(self, step_number: int) -> bool:
        return step_number % self.every == 0

    def hook_modules(self, wanted: bool) -> None:
        if wanted and self.is_open and self.capture.guard.is_on:
            MODULE_HOOKS.join(self.capture)
        elif self.capture in MODULE_HOOKS.users:
            MODULE_HOOKS.leave(self.capture)
            self.capture.forget_running_calls()

    # What the loop sees

    def model_changed(self, added: list[str], removed: list[str]) -> None:
        self.rows.forget_order()
        if self.capture.forwards.passes:
            self.capture.forwards.unhooked.update(added)

    def pass_begins(self, backward: BackwardPass, request: Request) -> None:
        backward.recorded = self.is_recorded(self.step_number)
        if backward.recorded:  # otherwise it is soon enough once the pass has ended
            self.loop.follow_model()
        backward.forwards = self.capture.take_forwards()
        if backward.recorded:
            self.meters.tell(Meter.read_loss, backward, request.losses)
        if not self.was_reached:
            gradients = gradients_of(self.loop.parameters)
            self.left_over = {n for n in gradients if not all_zero([gradients[n]])}

    def pass_ended(self, backward: BackwardPass) -> None:
        if backward.selective and not backward.reached:  # as good as autograd.grad
            self.capture.saw_autograd_grad |= bool(backward.arrivals)
            backward.arrivals.clear()
        if not self.was_reached and backward.reached & self.left_over:
            warn(LEFT_OVER)
        self.was_reached |= bool(backward.reached or backward.arrivals)

    # Finished steps

    def finish_step(self, step: Step, measured: Measured) -> None:
        """Fill in the step from what all ranks measured."""
        parameters = self.loop.parameters
        device = next((p.device for p in parameters.values()), torch.device("cpu"))
        shares = self.ranks.gather(self.own_share(measured), device)
        rows = joining.join_rows([share.rows for share in shares], parameters)
        if name := joining.first_unsynced(shares, parameters):
            warn(UNSYNCED.format(name=name))
        step.loss = joining.mean_loss(shares)
        step.norm = joining.total_norm(rows)
        if measured.at_update is not None and self.loop.norms_guard.is_on:
            at_update = [share.at_update or {} for share in shares]
            joined = joining.join_rows(at_update, parameters)
            step.norm_at_update = joining.total_norm(joined) or 0.0
        if measured.has_table:
            step.events = joining.join_events(shares, self.meters.members)
            step.table = joining.make_table(rows, shares, self.meters.members)
        if measured.backwards and measured.backwards[-1].scale:
            step.scale = measured.backwards[-1].scale.value

    def own_share(self, measured: Measured) -> joining.Share:
        share = joining.Share({}, measured.loss)
        norms = measured.norms
        if not self.loop.norms_guard.is_on:
            trainable = [n for n, p in self.loop.parameters.items() if p.requires_grad]
            norms = dict.fromkeys(trainable, Status.UNOBSERVED)
        if measured.at_update is not None:
            share.at_update = as_rows(measured.at_update)
        if not measured.has_table:
            share.rows = as_rows(norms)
            return share
        backwards = measured.backwards
        if self.capture.guard.is_on:
            calls = collect_calls(backwards or [self.pass_that_never_ran()], self.tree)
        else:
            calls = Calls(are_unknown=True)
        calls.only_autograd_grad = self.capture.saw_autograd_grad and not calls.arrivals
        share.rows = self.rows.build(calls, self.loop.parameters, norms)
        observed = Observed(backwards, calls, measured.movements, norms)
        for meter in self.meters.members:
            if findings := meter.guard(read_meter, meter, observed):
                share.meters[meter.title()] = findings
        return share

    def pass_that_never_ran(self) -> BackwardPass:
        """Stands for a step without backward, to which the latest calls belong."""
        return BackwardPass(forwards=self.capture.take_forwards())

    def append(self, step: Step) -> None:
        """Add a step to the history, and move on to the next."""
        if not self.guard.is_on:  # it went off in the middle of this step
            return
        self.history.append(step)
        self.step_number += 1
        # A step's end may show only after the next one's first calls.
        upcoming = self.step_number, self.step_number + 1
        self.loop.is_near_recorded_step = any(map(self.is_recorded, upcoming))
        self.capture.end_step()
        MODULE_HOOKS.leave(self.wrapper_finder)

    def warn_if_never_reached(self) -> None:
        if not self.was_reached and self.guard.is_on:
            warnings.warn(NO_BACKWARD, stacklevel=3)


def read_meter(meter: Meter, observed: Observed) -> joining.MeterShare:
    return joining.MeterShare(
        list(meter.tallies(observed)), list(meter.events(observed))
    )


def as_rows(norms: dict[str, Gradient]) -> dict[Key, Gradient]:
    return dict(zip(parameter_keys(tuple(norms)), norms.values()))


@lru_cache(maxsize=8)
def parameter_keys(names: tuple[str, ...]) -> list[Key]:
    """Each step has the same ones."""
    return [Key("parameter", name) for name in names]
