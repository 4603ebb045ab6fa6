"""One rank's failures, from when they happen until the leader has counted them."""

import logging
import signal

from lockstep.protocol.messages import Incident
from lockstep_api.ledger import Failure, Ledger

log = logging.getLogger(__name__)


class Incidents:
    """Gives each failure a key: its round, and how often this rank has failed in that round."""

    def __init__(self) -> None:
        self.uncounted: list[Incident] = []
        self._last_key = (0, 0)
        self._logged = ""

    def add(self, failure: Failure, round: int, step: int) -> None:
        log.error("%s", failure.headline)
        self.log_once(failure.message)
        last_round, count = self._last_key
        self._last_key = (round, 1) if round > last_round else (last_round, count + 1)
        self.uncounted.append(Incident(key=self._last_key, step=step, failure=failure))

    def add_to_round(self, failure: Failure, round: int, step: int, *, has_trained: bool) -> None:
        """However many of a script's processes fail in one round, that is one incident."""
        log.error("%s", failure.headline)
        self.uncounted.append(
            Incident(key=(round, 1), step=step, failure=failure, has_trained=has_trained)
        )

    def log_once(self, traceback: str) -> None:
        if traceback != self._logged:
            self._logged = traceback
            log.error("%s", traceback)

    def take(self, ledger: Ledger) -> list[Incident]:
        """What to send. One may count nothing and still be fatal, so each goes at least once."""
        taken = self.uncounted
        self.uncounted = [incident for incident in taken if incident.key > ledger.incident]
        return taken


def cause_of_death(code: int, *, out_of_memory: bool) -> tuple[str, str]:
    if code - 128 not in signal.valid_signals():
        return "Error", f"exited with code {code} before training was over"
    reason = "OOMKilled" if out_of_memory and code == 137 else "Killed"
    return reason, f"ended by signal {code - 128} ({signal.strsignal(code - 128)})"
