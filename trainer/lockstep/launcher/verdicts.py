"""Who is to blame for what became of a script's processes. Pure functions."""

from typing import NamedTuple

from lockstep.agent.hangs import BUILD_SECONDS, STOPPED_SECONDS
from lockstep.agent.incidents import cause_of_death
from lockstep.launcher.messages import Exiting, Status
from lockstep_api.ledger import BAD_INPUT

# A process whose threads have been silent this long holds the interpreter, and so is not waiting.
_FROZEN_SECONDS = 2


class Blame(NamedTuple):
    """A failure, but for who failed."""

    reason: str
    exit_code: int | None
    message: str


def of_exception(exiting: Exiting) -> Blame | None:
    reason = {"exception": "Exception", "badInput": BAD_INPUT}.get(exiting.cause or "")
    return Blame(reason, 1, exiting.message) if reason else None


def is_signal(code: int) -> bool:
    return cause_of_death(code, out_of_memory=False)[0] != "Error"


def of_exit(code: int, output: str, *, out_of_memory: bool) -> Blame:
    reason, message = cause_of_death(code, out_of_memory=out_of_memory)
    if reason == "Error":
        return Blame(reason, code, output or f"exited with code {code}")
    return Blame(reason, code, f"{output}\n{message}")


class Pulse(NamedTuple):
    """What is known of the progress of the job as a whole."""

    has_stepped: bool
    """In any round."""
    started_at: float
    beat_at: float | None
    """Rank 0's last sign of progress. None before its first in this round, and after its last."""
    has_begun: bool
    """Whether rank 0 has shown any in this round."""


def silence(status: Status, pulse: Pulse, now: float) -> float:
    """A rank that never reports makes progress as long as rank 0 does."""
    beat_at = status.beat_at if status.beats else pulse.beat_at
    return now - beat_at if beat_at else 0


def is_waiting(status: Status, unheard_seconds: float) -> bool:
    return status.is_waiting and unheard_seconds < _FROZEN_SECONDS


def hang(
    status: Status, pulse: Pulse, now: float, timeout: int, *, unheard: float, stopped: float
) -> str | None:
    if not timeout:
        return None
    if stopped >= min(timeout, STOPPED_SECONDS):
        return f"stopped by a signal for {stopped:.0f} s"
    if is_waiting(status, unheard) or not pulse.has_stepped:
        return None
    # A restart may load data for far longer than a step takes.
    if not (status.step_at or pulse.has_begun):
        seconds = now - pulse.started_at
        is_late = seconds >= max(timeout, BUILD_SECONDS)
        return f"no step {seconds:.0f} s after its restart" if is_late else None
    if (seconds := silence(status, pulse, now)) >= timeout:
        return f"no progress for {seconds:.0f} s" + f" after step {status.step}" * bool(status.step)
    return None
