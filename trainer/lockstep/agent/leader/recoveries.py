"""Measures each recovery: its way, the length of its phases, and the steps that it lost."""

from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Metrics, Order
from lockstep_api.ledger import Ledger, Way
from lockstep_api.status import Recovery, RecoveryPhase


class Recoveries:
    """A recovery lasts from the last step before a fault to the first after it."""

    def __init__(self, last: Recovery | None, clock: Clock) -> None:
        self.last, self._clock = last, clock
        self.step: int | None = None
        """The furthest step that the job has finished."""
        self._seconds: dict[RecoveryPhase, float] | None = None
        self._phase: RecoveryPhase = "detect"
        self._phase_began = 0.0
        self._way: Way = "inPlace"
        self._steps_lost = 0
        self._has_resumed = False

    @property
    def is_under_way(self) -> bool:
        return self._seconds is not None

    def begin(self, view: View) -> None:
        """A fault during a recovery only makes that one longer."""
        pauses = [r.seconds_since_step for r in view.ranks.values() if r.seconds_since_step]
        if self._seconds is None and pauses:
            self._seconds, self._phase, self._way, self._steps_lost = {}, "detect", "inPlace", 0
            self._phase_began = self._clock() - min(pauses)

    def enter(self, phase: RecoveryPhase) -> None:
        if self._seconds is not None:
            now, before = self._clock(), self._seconds.get(self._phase, 0)
            self._seconds[self._phase] = before + now - self._phase_began
            self._phase, self._phase_began = phase, now

    def round_started(self, view: View, order: Order) -> None:
        if order.round and order.round.supply:
            self._way = "checkpoint" if self._way == "checkpoint" else "handover"
        elif not order.sources:
            self._way, self._has_resumed = "checkpoint", True
        elif self._way == "inPlace" and any(view.ranks[id].handed_over for id in order.ranks):
            self._way = "handover"

    def round_restored(self, first: Metrics, ledger: Ledger) -> None:
        # Otherwise a step that only the dead rank had finished would count.
        lost = max(0, (self.step or 0) - first.first_step) if self._has_resumed else 0
        ledger.steps_lost += lost
        self._steps_lost += lost
        self.step, self._has_resumed = first.first_step, False

    def stepped(self, metrics: Metrics, ledger: Ledger) -> None:
        if self._seconds is None:
            return
        self.enter("firstStep")
        seconds, self._seconds = self._seconds, None
        ledger.count_recovery(self._way, sum(seconds.values()))
        self.last = Recovery(
            way=self._way,
            step=metrics.first_step,
            steps_lost=self._steps_lost,
            seconds=round(sum(seconds.values()), 3),
            phase_seconds={phase: round(value, 3) for phase, value in seconds.items()},
        )
