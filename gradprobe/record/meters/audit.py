"""What norms cannot show: whether weights move, and whether gradients are cleared."""

from functools import partial

from ..measuring.gauge import Reading
from ..passes import BY_HAND, BackwardPass, Request
from ..steps.gradients import gradients_of
from ..steps.loop import Cycle
from .base import Meter

PATIENCE = 64  # backward passes for which the audit waits for an update


def is_audited(number: int) -> bool:
    """0 to 8, then 16, 32... so that the audit's cost fades."""
    is_power_of_two = number.bit_count() == 1
    return number < 8 or is_power_of_two


class Audit(Meter):
    in_recorder = True

    def start(self) -> None:
        self.updates = 0
        self.passes_since_update = 0
        self.has_seen_weights = False
        #: For each gradient that an update has used, its norm before each later pass.
        self.spent: dict[str, list[Reading]] = {}

    def model_changed(self, added: list[str], removed: list[str]) -> None:
        """What is known under a name no longer holds once another parameter has it."""
        self.updates = 0  # so that the new ones get as close a look
        self.spent = {}
        for name in removed:
            self.facts.moved.pop(name, None)

    def wants_change(self) -> bool:
        return is_audited(self.updates) and self.passes_since_update < PATIENCE

    def pass_begins(self, backward: BackwardPass, request: Request) -> None:
        if self.wants_change():
            self.read_spent_gradients()
            self.note_zero_weights()
        else:
            self.spent = {}
        self.passes_since_update += 1

    def read_spent_gradients(self) -> None:
        gradients = gradients_of(self.loop.parameters, self.spent)
        norms = self.gauge.norms(list(gradients.values()))
        self.spent = {
            name: [*self.spent[name], norm] for name, norm in zip(gradients, norms)
        }

    def note_zero_weights(self) -> None:
        cycle = self.loop.cycle
        if cycle.change is None or cycle.pass_count:
            return
        peaks = cycle.change.peaks_before(self.gauge)
        is_first = not self.has_seen_weights
        self.has_seen_weights = True

        def note() -> None:
            self.facts.all_zero = [name for name in peaks if peaks[name].value == 0]
            if is_first:
                self.facts.began_zero = self.facts.all_zero

        self.gauge.when_final(partial(self.guard, note))

    def cycle_ended(self, cycle: Cycle) -> None:
        if not cycle.updates:
            return
        used = cycle.updated & cycle.reached
        if self.wants_change():
            # A parameter with no movement was replaced, and the old one kept its gradient.
            lasting = used & cycle.movements.keys()
            used_again = {
                name: self.spent[name] for name in self.spent if name in lasting
            }
            self.gauge.when_final(partial(self.guard, self.report, cycle, used_again))
        self.updates += 1
        self.passes_since_update = 0
        if self.wants_change():
            self.spent |= {name: [] for name in used}

    def report(self, cycle: Cycle, used_again: dict[str, list[Reading]]) -> None:
        moved = {name for name, each in cycle.movements.items() if each.moved.value}
        if cycle.updates[0].by == BY_HAND:  # only the weights tell who was updated
            used_again = {
                name: used_again[name] for name in used_again if name in moved
            }
        uncleared = [
            name
            for name, norms in used_again.items()
            if norms and all(norm.value > 0 for norm in norms)
        ]
        self.facts.uncleared = list(dict.fromkeys(self.facts.uncleared + uncleared))

        # A fused optimizer skips an overflow without telling anyone.
        scaler = self.loop.scaler
        may_have_skipped = scaler is not None and scaler.is_enabled() and not moved
        if may_have_skipped or any(update.skipped for update in cycle.updates):
            return
        for name, movement in cycle.movements.items():
            if movement.pushed.value:
                share = movement.moved.value / movement.pushed.value
                self.facts.moved[name] = max(share, self.facts.moved.get(name, 0.0))
