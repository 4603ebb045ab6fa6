"""Measures each recovery: its way, the length of its phases, and the steps that it lost."""

from lockstep.agent.leader.view import View
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Metrics, Round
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
        self._may_go_back = False

    @property
    def is_under_way(self) -> bool:
        return self._seconds is not None

    def begin(self, view: View) -> None:
        """A fault during a recovery only makes that one longer."""
        pauses = [m.seconds_since_step for m in view.members.values() if m.seconds_since_step]
        if self._seconds is None and pauses:
            self._seconds, self._phase, self._way, self._steps_lost = {}, "detect", "inPlace", 0
            self._phase_began = self._clock() - min(pauses)

    def enter(self, phase: RecoveryPhase) -> None:
        if self._seconds is not None:
            now, before = self._clock(), self._seconds.get(self._phase, 0)
            self._seconds[self._phase] = before + now - self._phase_began
            self._phase, self._phase_began = phase, now

    def round_started(self, view: View, round: Round) -> None:
        is_older = bool(round.state and (round.state.shards or round.state.is_checked))
        self._may_go_back |= round.resumes or is_older
        if round.resumes:
            self._way = "checkpoint"
        elif self._way == "inPlace" and (
            is_older or any(m.handed_over for m in view.members.values())
        ):
            self._way = "handover"

    def round_restored(self, first: Metrics, ledger: Ledger) -> None:
        # Of a replicated state, a step that only the dead rank had finished does not count.
        lost = max(0, (self.step or 0) - first.first_step) if self._may_go_back else 0
        ledger.steps_lost += lost
        self._steps_lost += lost
        self.step = first.first_step
        self._may_go_back = False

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
