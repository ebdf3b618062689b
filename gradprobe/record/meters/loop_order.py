"""The order in which the loop calls backward, clips, updates and clears, with the lines."""

from collections.abc import Iterator

from ...data import Event
from ...data.evidence.loop import Action, LoopCall, LoopOrder
from ...inspection.source import line_that_calls
from ..steps.loop import Cycle
from .base import Meter, Observed

MOST_CALLS = 64  # a loop that never updates would add to the list for ever
WORDS = {
    Action.BACKWARD: "backward",
    Action.CLIP_NORM: "clip",
    Action.CLIP_VALUE: "clip",
    Action.UNSCALE: "unscale",
    Action.UPDATE: "step(",
    Action.CLEAR: "zero_grad",
}


class OrderOfCalls(Meter):
    def start(self) -> None:
        self.calls: list[LoopCall] = []
        #: How many of them there were, at the end of the latest update.
        self.calls_until_update = 0
        self.of_last_step: list[LoopCall] = []
        self.reported: list[LoopCall] = []

    def loop_calls(self, action: Action, names: set[str], limit: float | None) -> None:
        # On an accelerator, an optimizer inside backward has no frame of the user's.
        line = line_that_calls(WORDS[action])
        call = LoopCall(action, line, limit, self.loop.last_reached <= names)
        if call not in self.calls[-1:] and len(self.calls) < MOST_CALLS:
            self.calls.append(call)
        if action is Action.UPDATE:
            self.calls_until_update = len(self.calls)

    def cycle_ended(self, cycle: Cycle) -> None:
        """This may come as late as the next backward pass."""
        if cycle.updates:
            end = self.calls_until_update or len(self.calls)  # or it was by hand
            self.of_last_step = self.calls[:end]
            self.calls = self.calls[end:]
            self.calls_until_update = 0

    def events(self, observed: Observed) -> Iterator[Event]:
        calls = self.of_last_step or self.calls
        if calls and calls != self.reported:
            self.reported = list(calls)
            yield LoopOrder(calls=self.reported)
