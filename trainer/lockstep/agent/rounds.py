"""When a round ends, and who is in the next. The same for start, crash, eviction and resize."""

from lockstep.agent.crew import Crew
from lockstep.protocol import Mark, Order, Round, Seat
from lockstep_api.ledger import Ledger
from lockstep_api.roster import WorkerId
from lockstep_api.text import plural

# An elastic job waits this long for a rank that is being re-forked, and then trains on without it.
PATIENCE_SECONDS = 5


class Rounds:
    def __init__(self, *, durable: bool) -> None:
        self._durable = durable
        self._released: set[WorkerId] = set()
        self._waiting_since: float | None = None
        self._first_look = True
        self.order = Order()
        self.waiting_for = ""

    def advance(self, crew: Crew, ledger: Ledger, now: float) -> None:
        if self._first_look:
            # A predecessor's round, if it is whole, may finish its step.
            running = max(rank.round for rank in crew.ranks.values())
            self.order, self._first_look = Order(running=running, pause=True), False
        if self.order.running and not self._is_whole(crew):
            self.end()
        if not self.order.running:
            self._plan(crew, ledger, now)
        elif self.order.round and not self.order.round.farewell:
            seated = {seat.worker for seat in self.order.seats}
            # Newcomers can wait for a store that is down, if a pause would need it.
            stuck = any(r.parted and r.saves and r.saves.trouble for r in crew.ranks.values())
            if seated & crew.leavers or (crew.ready - seated and not stuck):
                self.order = self.order.model_copy(update={"pause": True})
            self._released |= crew.leavers - seated
        self._released &= crew.present.keys()
        unblock = bool(self.order.running) or crew.all_know_of_abort
        self.order = self.order.model_copy(
            update={"released": sorted(self._released), "unblock": unblock}
        )

    def end(self) -> None:
        self.order = Order()

    def _is_whole(self, crew: Crew) -> bool:
        if any(rank.aborted and rank.round == self.order.running for rank in crew.ranks.values()):
            return False
        if self.order.round:
            return all(seat in crew.ranks for seat in self.order.seats)
        seated = [rank for rank in crew.ranks.values() if rank.state == "seated"]
        seated = [rank for rank in seated if rank.round == self.order.running]
        return bool(seated) and len(seated) == seated[0].round_size

    def _plan(self, crew: Crew, ledger: Ledger, now: float) -> None:
        if busy := {seat.worker for seat, rank in crew.ranks.items() if rank.state == "seated"}:
            self.waiting_for = f"{_names(busy)} to rejoin"
            return
        self._waiting_since = self._waiting_since or now
        leavers = crew.leavers - self._released
        best = crew.furthest(crew.seats_of(crew.stayers | leavers))
        if leavers and best and (seats := self._farewell_seats(crew, best)):
            self._start(crew, ledger, seats, farewell=True)
            return
        if leavers and (best is None or self._can_spare_leavers(crew, best)):
            self._released |= leavers
        self.waiting_for = self._obstacle(crew, best, now)
        if not self.waiting_for:
            self._start(crew, ledger, crew.seats_of(crew.ready), farewell=False)

    def _farewell_seats(self, crew: Crew, best: Mark) -> list[Seat]:
        """Who must meet so that the state outlives the leavers, and has a checkpoint."""
        ready = [s for s in crew.seats_of(crew.stayers) if crew.ranks[s].state == "ready"]
        holders = [seat for seat, rank in crew.ranks.items() if rank.mark == best]
        holders = [seat for seat in holders if seat.worker not in self._released]
        if ready and not _same_step(crew.furthest(ready), best):
            return [holders[0], crew.last_writer(ready)]
        begun = (rank.saves.begun_step for rank in crew.ranks.values() if rank.saves)
        if self._durable and max(begun, default=0) < best.step:
            staying = [seat for seat in ready if _same_step(crew.ranks[seat].mark, best)]
            return [crew.last_writer(staying or holders)]
        return []

    def _can_spare_leavers(self, crew: Crew, best: Mark) -> bool:
        if _same_step(crew.furthest(crew.seats_of(crew.stayers)), best):
            return True
        saves = [rank.saves for rank in crew.ranks.values() if rank.saves]
        if self._durable and (not best.step or any(s.saved_step >= best.step for s in saves)):
            return True
        return not (crew.stayers or crew.expects_successor)

    def _obstacle(self, crew: Crew, best: Mark | None, now: float) -> str:
        building = crew.stayers - crew.ready
        enough = len(crew.ready) >= max(crew.roster.quorum, 1)
        has_state = best is not None and _same_step(crew.furthest(crew.seats_of(crew.ready)), best)
        patient = now - (self._waiting_since or now) < PATIENCE_SECONDS
        if building and ((patient and building - crew.cold) or not enough or not has_state):
            return f"{_names(building)} to build the recipe"
        # Before falling back to a checkpoint, hear from everyone who might hold more.
        if crew.absent and not (enough and has_state):
            return f"{_names(set(crew.absent))} to answer or be replaced"
        if not enough:
            return f"{plural(max(crew.roster.quorum, 1) - len(crew.ready), 'more worker')}"
        if crew.leavers and not has_state:
            return f"{_names(crew.leavers)} to finish saving"
        return ""

    def _start(self, crew: Crew, ledger: Ledger, seats: list[Seat], *, farewell: bool) -> None:
        best, marks = crew.furthest(seats), [crew.ranks[seat].mark for seat in seats]
        staying = [seat for seat in seats if seat.worker in crew.stayers]
        writer = seats.index(crew.last_writer(staying or seats))
        source = marks.index(best) if best else writer
        ledger.round += 1
        round = Round(
            number=ledger.round,
            generation=crew.roster.generation,
            size=len(seats),
            source=source,
            receivers=[r for r, mark in enumerate(marks) if r != source and (mark or 0) != best],
            writer=writer,
            resume=best is None,
            farewell=farewell,
            host=crew.host_of(seats[0].worker),
        )
        self.order = Order(running=round.number, round=round, seats=seats)
        self._waiting_since, self.waiting_for = None, ""


def _same_step(mark: Mark | None, best: Mark) -> bool:
    return mark is not None and mark.step == best.step


def _names(workers: set[WorkerId]) -> str:
    indices = sorted({index for index, _ in workers})
    listed = ", ".join(map(str, indices[:8])) + (" and more" if len(indices) > 8 else "")
    return f"worker{'s' if len(indices) > 1 else ''} {listed}"
