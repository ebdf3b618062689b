"""Follows a training loop: its backward passes, its updates, and where it clears."""

import inspect
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ...data.evidence.loop import Action
from ...inspection.graphs import nodes_behind
from .. import _torch
from ..forward.layers import Tree
from ..guard import Audience, Guard
from ..measuring.gauge import Gauge, Reading
from ..measuring.samples import Change, Movement
from ..passes import BY_HAND, BackwardPass, Clip, Request, Update
from .gradients import Accumulation, Marks, gradients_of
from .wrappers import is_sharded

STRAYS_KEPT = 1024
TWO_THREADS = "two threads were training this model at once"


@dataclass(eq=False)
class Cycle:
    """The backward passes since ``.grad`` was last cleared or used, and their updates."""

    pass_count: int = 0
    reached: set[str] = field(default_factory=set)
    updates: list[Update] = field(default_factory=list)
    change: Change | None = None
    #: The limit of the latest clip before the updates, and the norm that it found.
    clip_limit: float | None = None
    norm_at_clip: Reading | None = None
    #: What the updates did, if ``change`` was sampled. Set when the cycle ends.
    movements: dict[str, Movement] = field(default_factory=dict)

    @property
    def updated(self) -> set[str]:
        return set().union(*(update.parameters for update in self.updates))


class Observer:
    """Is told what a ``Loop`` sees, in this order."""

    guard: Guard

    def model_changed(self, added: list[str], removed: list[str]) -> None:
        """The names of the layers and parameters that came and went."""

    def loop_calls(self, action: Action, names: set[str], limit: float | None) -> None:
        """The loop is in a call that concerns these parameters, near a recorded step."""

    def wants_change(self) -> bool:
        """Whether to sample the weights for the cycle that is about to begin."""
        return False

    def pass_begins(self, backward: BackwardPass, request: Request) -> None: ...

    def pass_ended(self, backward: BackwardPass) -> None: ...

    def optimizer_stranded(self) -> None:
        """An optimizer steps that once held parameters of the model, and now holds none."""

    def update_begins(self, update: Update, optimizer: Optimizer) -> None: ...

    def update_ended(self, update: Update) -> None: ...

    def cycle_ended(self, cycle: Cycle) -> None:
        """Its gradients were used by updates or, if it has none, cleared."""


class Loop:
    """Its methods are called with the lock held, since any thread may train something."""

    def __init__(
        self, tree: Tree, gauge: Gauge, guard: Guard, norms_guard: Guard
    ) -> None:
        self.tree = tree
        self.gauge = gauge
        self.guard = guard
        self.norms_guard = norms_guard
        self.observers: Audience[Observer] = Audience([])
        self.parameters: dict[str, Tensor] = {}
        self.names_by_id: dict[int, str] = {}

        self.lock = threading.RLock()
        #: The thread that trains the model.
        self.thread = threading.get_ident()

        #: If not, whatever serves only a step's table and evidence can be left out.
        self.is_near_recorded_step = True

        self.cycle = Cycle()
        self.running: BackwardPass | None = None
        self.live_marks: WeakSet[Marks] = WeakSet()
        self.marks_before_pass = Marks({})
        self.accumulation = Accumulation({}, Marks({}), set())
        self.last_reached: set[str] = set()

        self.updating: Update | None = None
        self.last_updates: list[Update] = []
        #: The parameters of each optimizer that was given, or seen to hold any of ours.
        self.optimizers: WeakKeyDictionary[Optimizer, set[str]] = WeakKeyDictionary()
        self.optimized: set[str] = set()

        self.given_scaler: GradScaler | None = None
        self.finds_scaler = False
        #: By thread, the scaler whose scale the next backward pass carries.
        self.found_scalers: dict[int, GradScaler] = {}
        #: Parameters whose gradients were unscaled since the last backward pass.
        self.unscaled_names: set[str] = set()

    def open(self) -> None:
        self.thread = threading.get_ident()
        self.refresh_parameters()

    def release(self) -> None:
        self.drop_marks()
        self.observers = Audience([])
        self.parameters = {}
        self.cycle = Cycle()
        self.accumulation = Accumulation({}, Marks({}), set())
        self.given_scaler = None
        self.found_scalers = {}

    # The model

    def follow_model(self) -> None:
        """Take in any layers and parameters that have come or gone."""
        if not self.tree.has_changed():
            return
        if self.updating is None:  # a step that is over belongs to the model as it was
            self.guard(self.settle)
        self.refresh_parameters()

    def refresh_parameters(self) -> None:
        """Not during forward or backward, when FSDP2 puts others in their place."""
        if self.tree.holds_same_objects():
            return
        if self.tree.has_changed():
            self.read_model_again()
        parameters = self.tree.parameters()
        if self.tree.ties_have_changed(parameters):
            self.read_model_again()
            parameters = self.tree.parameters()
        self.parameters = parameters
        self.names_by_id = dict(zip(map(id, parameters.values()), parameters))
        self.tree.note_objects()

    def read_model_again(self) -> None:
        added, removed = self.tree.read_again()
        self.optimized.difference_update(removed)  # a new one may have the name
        if added or removed:
            self.observers.tell(Observer.model_changed, added, removed)

    def names_in(self, tensors: Iterable[Tensor]) -> set[str]:
        names = self.names_by_id
        return {names[each] for each in map(id, tensors) if each in names}

    def held_by(self, optimizer: Optimizer) -> set[str]:
        groups = optimizer.param_groups
        return self.names_in(p for group in groups for p in group["params"])

    def take_optimizer(self, optimizer: Optimizer, names: set[str]) -> None:
        self.optimizers[optimizer] = names
        self.optimized |= names

    def read_norms(
        self, names: set[str] | None, quick: bool = False
    ) -> dict[str, Reading]:
        """Of those that have a gradient. It is empty once this has been switched off."""
        gradients = gradients_of(self.parameters, names)
        if not gradients:
            return {}
        read = self.gauge.quick_norms if quick else self.gauge.norms
        return dict(zip(gradients, self.norms_guard(read, [*gradients.values()]) or []))

    def mark(self, gradients: dict[str, Tensor]) -> Marks:
        marks = Marks(gradients)
        self.live_marks.add(marks)
        return marks

    def drop_marks(self) -> None:
        """``model.to`` may swap each ``.grad``, which torch refuses under a weak reference."""
        for marks in self.live_marks:
            marks.tensors.clear()

    def note_call(
        self, action: Action, names: set[str], limit: float | None = None
    ) -> None:
        if names and self.is_near_recorded_step:
            self.observers.tell(Observer.loop_calls, action, names, limit)

    # Threads

    @property
    def is_own_thread(self) -> bool:
        """On an accelerator, our backward pass runs on a thread of autograd's."""
        if threading.get_ident() == self.thread:
            return True
        return self.running is not None and _torch.graph_task() != _torch.NO_TASK

    def take_over_thread(self) -> bool:
        """Reading a ``.grad`` while another thread's backward writes it can crash."""
        if self.running is None:
            self.thread = threading.get_ident()
        else:
            self.guard.switch_off(TWO_THREADS)
        return self.guard.is_on

    def reaches_model(self, roots: list[Tensor]) -> bool:
        leaves = (getattr(node, "variable", None) for node in nodes_behind(roots))
        return any(id(leaf) in self.names_by_id for leaf in leaves)

    # Backward passes

    def follow_if_ours(self, request: Request) -> bool:
        if any(root.is_meta for root in request.roots):
            return False
        is_ours = self.is_own_thread or (
            self.reaches_model(request.roots) and self.take_over_thread()
        )
        if is_ours:
            self.before_backward(request)
        return is_ours

    def before_backward(self, request: Request) -> None:
        is_repeat = self.is_repeating()
        if not is_repeat:
            self.settle()
            self.sample_weights()
        backward = BackwardPass(request.selective, is_repeat=is_repeat)
        self.read_loss_and_scale(backward, request)
        self.marks_before_pass = self.mark(gradients_of(self.parameters))
        self.unscaled_names = set()
        self.observers.tell(Observer.pass_begins, backward, request)
        self.running = backward

    def after_backward(self) -> None:
        backward, self.running = self.running, None
        if backward is None:
            return
        self.refresh_parameters()
        gradients = gradients_of(self.parameters)
        backward.reached = self.reached_by(backward, gradients)
        if backward.reached and not backward.is_repeat:
            self.last_reached = backward.reached
            self.note_call(Action.BACKWARD, backward.reached)
            self.add_to_cycle(backward, self.mark(gradients))
        self.observers.tell(Observer.pass_ended, backward)
        if backward.used_up:
            self.end_cycle_if_all_updated()

    def backward_failed(self) -> None:
        self.running = None

    def reached_by(
        self, backward: BackwardPass, gradients: dict[str, Tensor]
    ) -> set[str]:
        if is_sharded(self.parameters):  # FSDP2 adds to a shard and leaves no mark
            return {name for name, p in self.parameters.items() if p.requires_grad}
        return self.marks_before_pass.changed_among(gradients).union(backward.used_up)

    def add_to_cycle(self, backward: BackwardPass, marks: Marks) -> None:
        self.cycle.pass_count += 1
        self.cycle.reached |= backward.reached
        self.accumulation = Accumulation(self.parameters, marks, self.cycle.reached)
        if self.cycle.change:
            self.cycle.change.note_gradients()
        if self.updating:
            self.updating.backward_passes += 1

    def read_loss_and_scale(self, backward: BackwardPass, request: Request) -> None:
        backward.losses = list(map(self.gauge.number, request.losses))
        if not (self.scaler and self.scaler.is_enabled()):
            return
        if on_device := [*request.losses, *self.parameters.values()]:
            scale = scale_of(self.scaler, on_device[0].device)
            (backward.scale,) = self.gauge.numbers(scale)

    def is_repeating(self) -> bool:
        """Whether an optimizer's closure is starting over, within one update."""
        if self.updating is None or not self.updating.backward_passes:
            return False
        return self.was_cleared()

    def was_cleared(self) -> bool:
        """Whether the gradients of the latest backward pass are gone."""
        return self.accumulation.was_cleared(self.optimized, by_hand=not self.optimized)

    # Cycles

    def settle(self) -> None:
        """End the cycle if its gradients have since been used or cleared."""
        self.notice_update_by_hand()
        if self.cycle.updates or (self.cycle.pass_count and self.was_cleared()):
            self.end_cycle()

    def notice_update_by_hand(self) -> None:
        """Once an optimizer is known, other changes are clamps, averages or loads."""
        cycle = self.cycle
        if self.optimized or not cycle.pass_count or cycle.change is None:
            return
        if not self.is_change_wanted():
            cycle.change = None
        elif cycle.change.has_happened():
            self.note_update(Update(BY_HAND, set(cycle.reached)))

    def is_change_wanted(self) -> bool:
        return any(self.observers.tell(Observer.wants_change).values())

    def sample_weights(self) -> None:
        if not self.cycle.pass_count:
            wanted = self.is_change_wanted()
            self.cycle.change = Change.of(self.parameters) if wanted else None

    def end_cycle_if_all_updated(self) -> None:
        """If not, another optimizer may follow. The next backward pass then ends it."""
        if self.cycle.reached <= self.cycle.updated:
            self.end_cycle()

    def end_cycle(self) -> None:
        cycle, self.cycle = self.cycle, Cycle()
        self.last_updates = cycle.updates
        if cycle.change and cycle.updates:
            movements = cycle.change.measure(self.gauge)
            cycle.movements = {
                name: movement
                for name, movement in movements.items()
                # Else it was replaced, as when a framework shards the model.
                if cycle.change.parameters[name] is self.parameters.get(name)
            }
        self.observers.tell(Observer.cycle_ended, cycle)

    # Updates

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.is_own_thread and not (self.running or self.cycle.pass_count):
            self.refresh_parameters()
        names = self.held_by(optimizer)
        if not names and self.optimizers.get(optimizer):
            self.observers.tell(Observer.optimizer_stranded)
        if not names or not (self.is_own_thread or self.take_over_thread()):
            return
        self.take_optimizer(optimizer, names)
        update = Update(type(optimizer).__name__, names, id(optimizer))
        update.rates = self.rates_of(optimizer)
        update.has_closure = has_closure
        if self.running:
            # An optimizer that runs inside backward clears its gradients at once.
            self.running.used_up |= self.read_norms(names)
        elif steps_again(update, self.cycle.updates):
            self.end_cycle()
        elif self.joins_last_cycle(update):
            return
        if not (self.running or has_closure):
            self.sample_weights()  # unless a backward pass has: .grad may be set by hand
        self.updating = update
        self.observers.tell(Observer.update_begins, update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        update = self.updating
        if update is None or update.optimizer_id != id(optimizer):
            return
        self.updating = None
        self.note_call(Action.UPDATE, update.parameters)
        self.note_update(update)
        if not self.running:
            self.end_cycle_if_all_updated()

    def update_skipped(self, optimizer: Optimizer) -> None:
        self.before_update(optimizer, has_closure=False)
        if self.updating and self.updating.optimizer_id == id(optimizer):
            self.updating.skipped = True
        self.after_update(optimizer)

    def note_update(self, update: Update) -> None:
        self.cycle.updates.append(update)
        self.observers.tell(Observer.update_ended, update)

    def joins_last_cycle(self, update: Update) -> bool:
        """A further optimizer that steps on gradients whose cycle has just ended."""
        if self.cycle.pass_count or self.cycle.updates or update.has_closure:
            return False
        if not self.last_updates or steps_again(update, self.last_updates):
            return False
        self.last_updates = [*self.last_updates, update]
        return True

    def rates_of(self, optimizer: Optimizer) -> list[Reading]:
        """A rate that is a tensor goes through the gauge, or the host would wait."""
        rates = []
        for group in optimizer.param_groups:
            rate = group.get("lr")
            if rate is None or not self.names_in(group["params"]):
                continue
            if isinstance(rate, Tensor):
                rates.append(self.gauge.number(rate))
            else:
                rates.append(Reading(float(rate)))
        return rates

    # Clipping and clearing

    def clipped(self, clip: Clip) -> None:
        names = self.names_in(clip.parameters)
        if not names:
            return
        limit = float(clip.limit)
        self.note_call(clip.action, names, limit)
        is_in_time = self.cycle.pass_count and not self.cycle.updates
        if clip.action is Action.CLIP_NORM and is_in_time:
            self.cycle.clip_limit = limit
            if type(clip.total_norm) is Tensor:  # a sharded one is this rank's alone
                (self.cycle.norm_at_clip,) = self.gauge.numbers(clip.total_norm)

    def clears(self, owner: Optimizer | nn.Module) -> None:
        if not self.is_near_recorded_step:
            return
        if isinstance(owner, nn.Module):
            self.note_call(Action.CLEAR, self.names_in(owner.parameters()))
        else:
            self.note_call(Action.CLEAR, self.held_by(owner))

    # The scaler

    @property
    def scaler(self) -> GradScaler | None:
        return self.given_scaler or self.found_scalers.get(self.thread)

    def scaling_begins(self, scaler: GradScaler) -> None:
        if self.finds_scaler:
            self.found_scalers[threading.get_ident()] = scaler

    def scaling_ends(self, scaler: GradScaler) -> None:
        if self.found_scalers.get(threading.get_ident()) is scaler:
            del self.found_scalers[threading.get_ident()]

    def unscaled(self, optimizer: Optimizer) -> None:
        names = self.held_by(optimizer)
        self.unscaled_names |= names
        self.note_call(Action.UNSCALE, names)

    def scaler_stepped(self, optimizer: Optimizer, was_skipped: bool) -> None:
        self.unscaled_names |= self.held_by(optimizer)  # a fused one unscales by itself
        if was_skipped:
            self.update_skipped(optimizer)


def scale_of(scaler: GradScaler, device: torch.device) -> Tensor:
    """The scale as a tensor, since ``get_scale`` makes the host wait."""
    one = torch.ones((), dtype=torch.float32, device=device)
    return inspect.unwrap(GradScaler.scale)(scaler, one)


def steps_again(update: Update, earlier: list[Update]) -> bool:
    return any(each.optimizer_id == update.optimizer_id for each in earlier)


@dataclass
class Passes:
    """The backward passes that may make up one step."""

    own: list[BackwardPass] = field(default_factory=list)
    #: Those that reached none of our parameters: another model's, or a detached loss's.
    strays: deque[BackwardPass] = field(
        default_factory=lambda: deque(maxlen=STRAYS_KEPT)
    )

    def add(self, backward: BackwardPass) -> None:
        (self.own if backward.reached else self.strays).append(backward)

    def chosen(self) -> list[BackwardPass]:
        return self.own or list(self.strays)
