"""A worker's failures: whom to blame for an exit, and what to tell the leader until it counts."""

import logging
import signal
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.agent.rank import Rank
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Incident
from lockstep.protocol.rank_messages import Raised
from lockstep_api.ledger import UNPROTECTED, Failure, Ledger

log = logging.getLogger(__name__)

_MAX_BACK_OFF_SECONDS = 30
_REPEAT_SECONDS = 24 * 3600


class Exit(NamedTuple):
    """How a process has ended."""

    code: int
    """As a shell would give it."""
    is_out_of_memory: bool = False
    stack: str = ""
    output: str = ""
    """The end of a script's standard error."""

    @property
    def is_by_signal(self) -> bool:
        return self.code - 128 in signal.valid_signals()


class FailureCause(NamedTuple):
    """A failure, but for its worker."""

    rank: int | None
    reason: str
    exit_code: int | None
    message: str
    is_shared: bool | None = None


def of_error(rank: Rank, error: Raised, exit_code: int = 1) -> FailureCause:
    return FailureCause(
        rank.number, error.reason, exit_code, error.message, error.is_shared or None
    )


def of_exit(rank: Rank, exit: Exit) -> FailureCause:
    if not exit.is_by_signal:
        plain = f"exited with code {exit.code} before training was over"
        return FailureCause(rank.number, "Error", exit.code, exit.output or plain)
    reason = "OOMKilled" if exit.is_out_of_memory and exit.code == 137 else "Killed"
    how = f"ended by signal {exit.code - 128} ({signal.strsignal(exit.code - 128)})"
    return FailureCause(rank.number, reason, exit.code, f"{exit.stack}\n{how}")


def of_launcher_exit(launcher: Rank, exit: Exit, ranks: Sequence[Rank]) -> FailureCause | None:
    """The ranks that a command has started itself know more than its exit code says.

    None if they have all failed because of another worker.
    """
    errors = [(one, one.exiting.error) for one in ranks if one.exiting and one.exiting.error]
    for rank, error in errors:
        if not error.is_blameless:
            return of_error(rank, error, exit.code)
    has_dead_rank = any(one.has_hung_up and not one.exiting for one in ranks)
    return of_exit(launcher, exit) if has_dead_rank or not errors else None


class Failures:
    """Gives each failure a key: its round, and how often that process's place has failed in it."""

    def __init__(self, worker: int, node: str, clock: Clock) -> None:
        self._worker = worker
        self._node = node or None
        self._clock = clock
        self._suspicious: tuple[tuple[int, int], float] | None = None
        """The key and the time of the last failure that may have been the machine's."""
        self.uncounted: list[Incident] = []
        self._round = 0
        self._in_round = Counter[int | None]()
        self._in_a_row = 0
        self._last_key = (0, 0)
        self._logged = ""

    def add(
        self, cause: FailureCause, place: int | None, round: int, step: int, *, has_trained: bool
    ) -> Failure:
        """Failures with no `place` are all one in their round."""
        failure = Failure(worker=self._worker, node=self._node, **cause._asdict())
        if failure.reason != UNPROTECTED:
            log.error("%s", failure.headline)
        if round > self._round:
            self._round = round
            self._in_round.clear()
        self._in_round[place] += 1
        key = self._round, 1 if place is None else self._in_round[place]
        self._in_a_row += key > self._last_key
        self._last_key = max(key, self._last_key)
        if self._node and failure.may_be_the_nodes and failure.reason != UNPROTECTED:
            before, at = self._suspicious or (key, 0.0)
            failure.is_repeat = (before < key and self._clock() - at < _REPEAT_SECONDS) or None
            self._suspicious = key, self._clock()
        self.uncounted.append(
            Incident(key=key, step=step, failure=failure, has_trained=has_trained)
        )
        return failure

    def log_once(self, traceback: str) -> None:
        if traceback != self._logged:
            self._logged = traceback
            log.error("%s", traceback)

    def note_progress(self) -> None:
        self._in_a_row = 0

    @property
    def in_a_row(self) -> int:
        """Since the worker's processes last got anywhere."""
        return self._in_a_row

    @property
    def back_off_seconds(self) -> float:
        return min(1 << min(max(self._in_a_row - 1, 0), 16), _MAX_BACK_OFF_SECONDS + 1) - 1

    def take(self, ledger: Ledger) -> list[Incident]:
        """What to send. One may count nothing and still be fatal, so each goes at least once."""
        taken = self.uncounted
        self.uncounted = [incident for incident in taken if incident.key > ledger.incident]
        return taken
