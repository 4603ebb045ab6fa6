"""Tells a hung rank from one that is only waiting."""

from typing import NamedTuple

from lockstep.protocol.heartbeat import Activity, Heartbeat

# A stopped process is not going to finish its step, so it does not get the whole timeout.
STOPPED_SECONDS = 10
# A timeout that suits steps may be far too short for loading data.
BUILD_SECONDS = 600
# An abort frees a rank within milliseconds on gloo and seconds on NCCL, unless a library is stuck.
ABORT_SECONDS = 10
# A hand-over may go this long without copying a tensor.
COPY_SECONDS = 30
# A hung rank gets this long to begin its hand-over. It cannot, if it hangs within a commit.
HUNG_HANDOVER_SECONDS = 3


class Vitals(NamedTuple):
    """What the agent can see of a rank from outside."""

    activity: Activity
    step: int
    silent_seconds: float
    stopped_seconds: float


def hang(vitals: Vitals, timeout: int) -> str | None:
    """What is wrong with the rank, if it is to blame."""
    if not timeout:
        return None
    if vitals.stopped_seconds >= min(timeout, STOPPED_SECONDS):
        return f"stopped by a signal for {vitals.stopped_seconds:.0f} s"
    if vitals.step and vitals.activity == Activity.WORKING and vitals.silent_seconds >= timeout:
        return f"no progress for {vitals.silent_seconds:.0f} s after step {vitals.step}"
    building = vitals.activity == Activity.BUILDING
    if vitals.step and building and vitals.silent_seconds >= max(timeout, BUILD_SECONDS):
        return f"still building the recipe after {vitals.silent_seconds:.0f} s"
    return None


def missed_abort(beat: Heartbeat, now: float, owed_since: float) -> bool:
    """A rank that is at work will get to the abort by itself."""
    is_waiting = beat.activity == Activity.WAITING_FOR_PEERS
    blocked = now - max(owed_since, beat.beat_at) if is_waiting else 0
    return max(blocked, now - (beat.abort_began_at or now)) >= ABORT_SECONDS


def missed_handover(beat: Heartbeat, now: float, asked_at: float, *, is_hung: bool) -> bool:
    """A rank that is at work may be in a long commit, which the hand-over waits for."""
    if beat.copied_at:
        return now - beat.copied_at >= COPY_SECONDS
    if is_hung:
        return now - asked_at >= HUNG_HANDOVER_SECONDS
    return beat.activity != Activity.WORKING and now - max(asked_at, beat.beat_at) >= COPY_SECONDS
