"""The leader's decisions, with no I/O: count failures, order rounds, and say how things are."""

import statistics

from lockstep.agent.crew import Crew
from lockstep.agent.rounds import Rounds
from lockstep.protocol import Figures, Incident, Order, Outcome, Saves, Seat, Standing, Summary
from lockstep_api.ledger import Failure
from lockstep_api.report import MAX_NOTICES, Phase

# Rounds may break this often in a row with nobody to blame before that counts as a failure.
UNEXPLAINED_BREAKS = 3
# A planned change of members that is over this soon is not worth calling a recovery.
RESIZE_SECONDS = 3
STRAGGLER_RATIO = 2
# Below this, differences between ranks are the operating system's noise.
STRAGGLER_SECONDS = 0.02


class Coordinator:
    def __init__(self, last: Summary, *, durable: bool) -> None:
        self.summary = last
        self._rounds = Rounds(durable=durable)
        self._ledger = last.report.ledger.model_copy()
        self._last_failure = last.report.last_failure
        self._figures, self._outcome = last.figures, last.outcome
        self._notices = dict.fromkeys(last.report.notices)
        self._incidents: list[Incident] = []
        self._step: int | None = None
        self._down_since: float | None = None
        self._last_order: Order | None = None
        self._paused_at: float | None = None
        self._unexplained = 0
        self._informed = self._fell_back = False

    def note(self, standing: Standing) -> None:
        """Keeps what a later standing of the same worker might no longer say."""
        self._ledger = self._ledger.merged(standing.ledger)
        self._incidents += standing.incidents
        self._notices |= dict.fromkeys(standing.notices)
        self._outcome = self._outcome or standing.outcome

    def decide(self, crew: Crew, now: float) -> Order | None:
        """None while a new leader has yet to hear from everyone: it must not abort blindly."""
        self._ledger = self._ledger.merged(crew.roster.ledger)
        self._informed = self._informed or (bool(crew.present) and not crew.unheard)
        if not self._informed:
            return None
        self._take_figures(crew, now)
        incidents, self._incidents = self._incidents, []
        for incident in incidents:
            self._count(incident, crew)
        if not self._outcome:
            self._break_deadlock(crew)
            self._advance(crew, now)
        self.summary = self._summarise(crew, now)
        return Order(unblock=crew.all_know_of_abort) if self._outcome else self._rounds.order

    def _take_figures(self, crew: Crew, now: float) -> None:
        known = self._figures
        if self._step is None:
            self._step = max(crew.roster.step, known.progress.step if known else 0)
        offered = [standing.figures for standing in crew.present.values() if standing.figures]
        newest = max(offered, key=_age, default=None)
        if newest and (known is None or _age(newest) >= _age(known)):
            self._figures = newest
            if (known is None or newest.round > known.round) and newest.round == self._ledger.round:
                # Otherwise a step that only the dead rank had finished would count.
                if self._fell_back:
                    self._ledger.steps_lost += max(0, self._step - newest.first_step)
                self._step, self._fell_back = newest.first_step, False
            if self._is_training() and newest.progress.step > newest.first_step:
                self._recovered(now)
        if self._is_training() or not self._rounds.order.running:
            steps = (rank.step for rank in crew.ranks.values() if rank.round == self._ledger.round)
            self._step = max(self._step, *steps, 0)

    def _recovered(self, now: float) -> None:
        self._unexplained = 0
        if self._down_since is not None:
            self._ledger.recoveries += 1
            self._ledger.recovery_seconds += now - self._down_since
            self._down_since = None

    def _is_training(self) -> bool:
        return self._figures is not None and self._figures.round == self._rounds.order.running

    def _count(self, incident: Incident, crew: Crew) -> None:
        ledger, limits = self._ledger, crew.roster.limits
        is_new = incident.key > ledger.incident
        if self._outcome or not (is_new or ledger.verdict(incident.failure, limits)):
            return
        if is_new:
            ledger.forgive_if_past(max(incident.step, self._step or 0))
            ledger.process_failures += 1
            ledger.incident = incident.key
        self._last_failure = incident.failure
        if verdict := ledger.verdict(incident.failure, limits):
            self._outcome = Outcome(phase="Failed", reason=verdict[0], message=verdict[1])

    def _blame(self, crew: Crew, order: Order, seat: Seat, reason: str, message: str) -> None:
        rank = order.seats.index(seat)
        failure = Failure(worker=seat.worker[0], rank=rank, reason=reason, message=message)
        self._count(Incident(key=(order.running, 1), step=0, failure=failure), crew)

    def _break_deadlock(self, crew: Crew) -> None:
        """No agent can see this one: each of its ranks is innocently waiting for the others."""
        order, timeout = self._rounds.order, crew.roster.limits.hang_timeout_seconds
        if not (timeout and self._step and order.seats):
            return
        waits = [crew.ranks[s].seconds_waiting if s in crew.ranks else 0 for s in order.seats]
        if min(waits) >= timeout:
            message = (
                f"every rank has waited {min(waits):.0f} s for the others: check the network,"
                " and that the recipe makes the same collective calls on every rank"
            )
            self._blame(crew, order, order.seats[waits.index(max(waits))], "Hang", message)
            self._rounds.end()

    def _advance(self, crew: Crew, now: float) -> None:
        before = self._rounds.order
        self._rounds.advance(crew, self._ledger, now)
        after = self._rounds.order
        if after.running and after.running == before.running:
            return
        self._fell_back |= bool(after.round and after.round.resume)
        planned = before.pause or (before.round and before.round.farewell)
        broke = before.running and not planned
        if before.pause or broke:
            self._paused_at = None if broke else now
        inherited_broken = self._last_order is None and not after.pause
        pauses = [r.seconds_since_step for r in crew.ranks.values() if r.seconds_since_step]
        if (broke or inherited_broken) and pauses and self._down_since is None:
            self._down_since = now - min(pauses)
        if after.round and self._last_order:
            self._check_explained(crew, self._last_order)
        if after.running or self._last_order is None:
            self._last_order = after

    def _check_explained(self, crew: Crew, last: Order) -> None:
        """Ranks that cannot reach each other would otherwise try again for ever, in silence."""
        now = {(seat.worker, seat.process): rank for seat, rank in crew.ranks.items()}
        ranks = [now.get((seat.worker, seat.process)) for seat in last.seats]
        errors = [(s, r.error) for s, r in zip(last.seats, ranks, strict=True) if r and r.error]
        if errors and all(ranks) and self._ledger.incident[0] < last.running:
            self._unexplained += 1
            if self._unexplained >= UNEXPLAINED_BREAKS:
                self._blame(crew, last, errors[0][0], "GroupError", errors[0][1])

    def _summarise(self, crew: Crew, now: float) -> Summary:
        seats = self._rounds.order.seats
        saves = crew.ranks[crew.last_writer(crew.ranks)].saves if crew.ranks else None
        straggler = self._straggler(crew) if self._is_training() else None
        resizing = self._paused_at is not None and now - self._paused_at < RESIZE_SECONDS
        phase, reason, message = self._describe(saves, straggler, resizing)
        report = self.summary.report.model_copy(
            update={
                "phase": phase,
                "reason": reason,
                "message": message,
                "progress": self._figures and self._figures.progress,
                "ledger": self._ledger.model_copy(),
                "last_failure": self._last_failure,
                "unreachable": crew.unreachable,
                "notices": list(self._notices)[-MAX_NOTICES:],
            }
        )
        return Summary(
            report=report,
            limits=crew.roster.limits,
            figures=self._figures,
            saves=saves if saves and saves.saved_at else self.summary.saves,
            ranks=len(seats),
            straggler=straggler,
            outcome=self._outcome,
        )

    def _straggler(self, crew: Crew) -> int | None:
        seats = self._rounds.order.seats
        work = [crew.ranks[seat].work_seconds if seat in crew.ranks else 0 for seat in seats]
        if len(work) < 2 or not all(work):
            return None
        slowest, usual = max(work), statistics.median_low(work)
        lags = slowest > STRAGGLER_RATIO * usual and slowest - usual > STRAGGLER_SECONDS
        return work.index(slowest) if lags else None

    def _describe(
        self, saves: Saves | None, straggler: int | None, resizing: bool
    ) -> tuple[Phase, str, str]:
        if self._outcome:
            return self._outcome.phase, self._outcome.reason, self._outcome.message
        waiting: Phase = "Recovering" if self._figures else "Starting"
        if saves and saves.trouble:
            return "Training" if self._is_training() else waiting, "StorageError", saves.trouble
        if straggler is not None:
            worker = self._rounds.order.seats[straggler].worker[0]
            slower = f"over {STRAGGLER_RATIO} times as long as the others"
            return "Training", "Straggler", f"rank {straggler} (worker {worker}) takes {slower}"
        if self._is_training() or (resizing and self._figures):
            return "Training", "Training", ""
        cause = self._rounds.waiting_for or "the ranks to connect and share their state"
        return waiting, waiting, f"waiting for {cause}"


def _age(figures: Figures) -> tuple[int, int]:
    return figures.round, figures.progress.step
