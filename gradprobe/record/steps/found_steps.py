"""Makes steps of the cycles that a ``Loop`` finds.

A step is what one update uses. Passes that are cleared with no update are no step,
unless the loop turns out not to update at all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.optim import Optimizer

from ...data import Status, Step
from ..engine import Engine, Measured
from ..measuring.gauge import Reading
from ..measuring.gradient_norm import Gradient
from ..passes import BackwardPass, Request, Update
from .loop import Cycle, Observer, Passes

# After this many clearings in a row, we take it that no update is coming. Attacks in
# adversarial training, and a critic's turns in a GAN, stay below it.
PATIENCE = 128


@dataclass
class Draft:
    """What has been measured of a cycle that may become a step."""

    passes: Passes = field(default_factory=Passes)
    #: Each gradient's norm as backward left it, which is before any clipping.
    norms: dict[str, Reading] = field(default_factory=dict)
    #: Of gradients that an earlier step left, to which this one has added nothing.
    stale: dict[str, Reading] = field(default_factory=dict)
    #: Those that the optimizers were given. None if a closure or a hook hid them.
    at_update: dict[str, Reading] | None = field(default_factory=dict)
    scaled_at_update: bool = False
    cycle: Cycle = field(default_factory=Cycle)


class FoundSteps(Observer):
    def __init__(self, engine: Engine, on_step: Callable[[Step], None]) -> None:
        self.engine = engine
        self.guard = engine.guard
        self.loop = engine.loop
        self.on_step = on_step
        self.draft = Draft()
        self.cleared: list[Draft] = []
        self.has_updated = False
        self.is_stalled = False
        self.most_cleared = 0

    @property
    def is_recorded(self) -> bool:
        return self.engine.is_recorded(self.engine.step_number)

    def wants_change(self) -> bool:
        """Without an optimizer, only the weights tell when a step ends."""
        return self.is_recorded or not self.loop.optimized

    def pass_begins(self, backward: BackwardPass, request: Request) -> None:
        if backward.is_repeat:
            backward.recorded = False

    def pass_ended(self, backward: BackwardPass) -> None:
        if backward.is_repeat:
            return
        self.draft.passes.add(backward)
        if backward.reached:
            self.draft.stale = {}
            for name in self.draft.norms.keys() - self.loop.parameters.keys():
                del self.draft.norms[name]  # it left the model between micro-batches
            for name, norm in self.read_norms().items():
                if name in self.loop.cycle.reached:
                    self.draft.norms[name] = norm
                else:
                    self.draft.stale[name] = norm
            self.draft.norms |= backward.used_up
        self.hook_modules()

    def read_norms(self, names: set[str] | None = None) -> dict[str, Reading]:
        return self.loop.read_norms(names, quick=not self.is_recorded)

    def update_begins(self, update: Update, optimizer: Optimizer) -> None:
        draft = self.draft
        if update.has_closure or self.loop.running:
            draft.at_update = None
            return
        if not draft.passes.own:  # the script may have filled .grad by itself
            draft.norms |= self.read_norms(update.parameters)
        if self.is_recorded and draft.at_update is not None:
            draft.at_update |= self.read_norms(update.parameters)
            # A scaler leaves the unscaling to a fused optimizer.
            draft.scaled_at_update = getattr(optimizer, "grad_scale", None) is not None

    def update_ended(self, update: Update) -> None:
        self.hook_modules()

    def cycle_ended(self, cycle: Cycle) -> None:
        draft, self.draft = self.draft, Draft()
        draft.cycle = cycle
        if cycle.updates:
            cleared, self.cleared = self.cleared, []
            self.most_cleared = max(self.most_cleared, len(cleared))
            self.has_updated = True
            self.is_stalled = False
            self.count_non_finite(cleared)
            self.make_step(draft, sum(len(each.passes.own) for each in cleared))
        else:
            cycle.change = None  # it will not be needed, and many of these may wait
            self.cleared.append(draft)
            if self.is_stalled or len(self.cleared) >= PATIENCE:
                self.is_stalled = True
                self.make_steps_of_cleared()
        self.hook_modules()

    def count_non_finite(self, cleared: list[Draft]) -> None:
        if cleared:
            self.engine.gauge.fetch()
            bad = [draft for draft in cleared if not is_finite(draft)]
            self.engine.history.facts.non_finite_cleared += len(bad)

    def hook_modules(self) -> None:
        """If a step's end shows only at the next backward, be ready for that forward."""
        cycle = self.loop.cycle
        ends_unseen = self.is_stalled or not self.loop.optimized or bool(cycle.updates)
        may_have_ended = ends_unseen and cycle.pass_count > 0
        next_is_recorded = self.engine.is_recorded(self.engine.step_number + 1)
        wanted = self.is_recorded or (may_have_ended and next_is_recorded)
        self.engine.hook_modules(wanted)

    def end_block(self) -> None:
        """Make steps of what is left, where it tells something."""
        self.loop.notice_update_by_hand()
        if self.loop.cycle.updates or self.draft.passes.own:
            self.loop.end_cycle()
        if not self.has_updated and not self.cleared and self.engine.step_number == 0:
            if self.draft.passes.strays:
                self.make_step(self.draft, discarded=0)
            return
        self.engine.gauge.fetch()
        skips_by_habit = self.engine.history.facts.non_finite_cleared > 0
        if skips_by_habit and len(self.cleared) <= self.most_cleared:
            self.count_non_finite(self.cleared)
            return
        # An update by hand that changes nothing cannot be seen, as in a dead network.
        unusual = not self.loop.optimized and len(self.cleared) > self.most_cleared
        # A script may stop, or skip its updates, at a NaN.
        non_finite = not all(map(is_finite, self.cleared))
        if not self.has_updated or unusual or non_finite:
            self.make_steps_of_cleared()

    def make_steps_of_cleared(self) -> None:
        while self.cleared:
            self.make_step(self.cleared.pop(0), discarded=0)

    def make_step(self, draft: Draft, discarded: int) -> None:
        self.engine.gauge.fetch()
        updates = draft.cycle.updates
        step = Step(self.engine.step_number, discarded=discarded)
        measured = self.measure(draft)
        self.engine.finish_step(step, measured)
        self.engine.was_reached |= bool(draft.norms)  # filled by the script itself
        step.passes = len(measured.backwards)
        step.updated_by = list(dict.fromkeys(update.by for update in updates))
        rates = [rate.value for update in updates for rate in update.rates]
        step.lr = max(rates, default=None)
        step.clip_limit = draft.cycle.clip_limit
        if step.clip_limit is not None and draft.cycle.norm_at_clip:
            step.clipped = draft.cycle.norm_at_clip.value > step.clip_limit
        overflowed = step.norm is not None and not math.isfinite(step.norm)
        # A fused optimizer is called even then, and does nothing.
        skipped_by_fused = overflowed and step.scale is not None and bool(updates)
        step.skipped = skipped_by_fused or any(update.skipped for update in updates)
        self.engine.append(step)
        self.engine.guard(self.on_step, step)

    def measure(self, draft: Draft) -> Measured:
        backwards = draft.passes.chosen()
        last = draft.passes.own[-1] if draft.passes.own else BackwardPass()
        norms: dict[str, Gradient] = {
            name: last.unscale(reading.value) for name, reading in draft.norms.items()
        }
        updated = draft.cycle.updated
        for name, reading in draft.stale.items():
            if name in updated and reading.value != 0:  # the optimizer applies it
                norms[name] = last.unscale(reading.value)
        resting = self.resting(draft.cycle)
        norms |= dict.fromkeys(resting, Status.RESTING)
        measured = Measured(backwards, norms, loss=summed_loss(backwards))
        measured.has_table = self.is_recorded and all(b.recorded for b in backwards)
        measured.movements = {
            name: movement
            for name, movement in draft.cycle.movements.items()
            if name not in resting
        }
        by_optimizer = any(update.optimizer_id for update in draft.cycle.updates)
        if measured.has_table and by_optimizer and draft.at_update is not None:
            unscale = last.unscale if draft.scaled_at_update else float
            measured.at_update = {
                name: unscale(reading.value)
                for name, reading in draft.at_update.items()
            }
        return measured

    def resting(self, cycle: Cycle) -> set[str]:
        """Parameters whose optimizer sat out a step that another one took."""
        if not cycle.updates:
            return set()
        return set().union(*self.loop.optimizers.values()) - cycle.updated


def summed_loss(backwards: list[BackwardPass]) -> float | None:
    if not backwards or not all(backward.losses for backward in backwards):
        return None
    return sum(each.unscale(loss.value) for each in backwards for loss in each.losses)


def is_finite(draft: Draft) -> bool:
    losses = [loss for backward in draft.passes.own for loss in backward.losses]
    return all(math.isfinite(each.value) for each in [*losses, *draft.norms.values()])
