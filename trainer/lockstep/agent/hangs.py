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


def missed_abort(vitals: Vitals) -> bool:
    waited = min(vitals.aborted_seconds, vitals.silent_seconds)
    return vitals.activity == Activity.WAITING_FOR_PEERS and waited >= REJOIN_SECONDS
