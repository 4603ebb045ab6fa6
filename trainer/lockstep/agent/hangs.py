"""Tells a hung rank from one that is only waiting."""

from typing import NamedTuple

from lockstep.pulse import Activity

# A stopped process is not going to finish its step, so it does not get the whole timeout.
STOPPED_SECONDS = 10
# An abort frees a rank that waits for its peers within milliseconds, unless a library is stuck.
REJOIN_SECONDS = 30
# A timeout that suits steps may be far too short for loading data.
BUILD_SECONDS = 600


class Vitals(NamedTuple):
    activity: Activity
    step: int
    silent_seconds: float
    stopped_seconds: float
    aborted_seconds: float
    """For how long it has owed an answer to an abort: its acknowledgement, or its return."""
    aborting_seconds: float = 0
    """For how long it has been inside NCCL's abort."""


def hang(vitals: Vitals, timeout: int) -> str | None:
    """What is wrong with the rank, if it is to blame."""
    if not timeout:
        return None
    if vitals.stopped_seconds >= min(timeout, STOPPED_SECONDS):
        return f"stopped by a signal for {vitals.stopped_seconds:.0f} s"
    if vitals.step and vitals.activity == Activity.WORKING and vitals.silent_seconds >= timeout:
        return f"no headway for {vitals.silent_seconds:.0f} s after step {vitals.step}"
    building = vitals.activity == Activity.BUILDING
    if vitals.step and building and vitals.silent_seconds >= max(timeout, BUILD_SECONDS):
        return f"still building the recipe after {vitals.silent_seconds:.0f} s"
    return None


def missed_abort(vitals: Vitals, timeout: int) -> bool:
    deadline = min(max(timeout, STOPPED_SECONDS), REJOIN_SECONDS) if timeout else REJOIN_SECONDS
    is_waiting = vitals.activity == Activity.WAITING_FOR_PEERS
    waited = min(vitals.aborted_seconds, vitals.silent_seconds) if is_waiting else 0
    return max(waited, vitals.aborting_seconds) >= deadline
