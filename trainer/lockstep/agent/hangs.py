"""Tells a hung rank from one that is only waiting. Pure functions."""

from typing import NamedTuple

from lockstep.protocol.heartbeat import Activity, Heartbeat

# A stopped process is not going to finish its step, so it does not get the whole timeout.
STOPPED_SECONDS = 10
# A timeout that suits steps may be far too short for loading data.
BUILD_SECONDS = 600
# An abort frees a rank within milliseconds on gloo and seconds on NCCL, unless a library is stuck.
ABORT_SECONDS = 10
# A hand-over may go this long without a sign of life.
COPY_SECONDS = 30
# A hung rank gets this long to begin its hand-over. It cannot, if it hangs within a commit.
HUNG_HANDOVER_SECONDS = 3
# A script is looked at four times a second, unless one of its threads holds the interpreter.
_SEEN_SECONDS = 1


class Vitals(NamedTuple):
    """What the agent can see of a rank from outside."""

    activity: Activity
    silent_seconds: float = 0
    stopped_seconds: float = 0


class JobProgress(NamedTuple):
    """What is known of a script's rank 0, since the other ranks need not report anything."""

    has_begun: bool = False
    """Whether it has taken a step in this round."""
    beat_at: float | None = None
    """Its last sign of progress. None after its last step."""


def vitals_of(beat: Heartbeat | None, job: JobProgress, now: float, stopped: float) -> Vitals:
    """A process with no heartbeat waits for others, as a shell does for its commands."""
    if beat is None:
        return Vitals(Activity.WAITING_FOR_PEERS, now - (job.beat_at or now), stopped)
    activity = Activity(beat.activity)
    beat_at = max(beat.beat_at, beat.copied_at)  # an update waits for the copy of the last step
    if activity == Activity.BUILDING and job.has_begun:
        activity = Activity.WORKING
        if not beat.beats:
            beat_at = job.beat_at or now
    if beat.seen_waiting_at and now - beat.seen_waiting_at < _SEEN_SECONDS:
        is_training = activity == Activity.WORKING or (beat.beats and activity == Activity.BUILDING)
        return Vitals(Activity.WAITING_FOR_PEERS, now - beat_at if is_training else 0, stopped)
    return Vitals(activity, now - beat_at, stopped)


def hang(vitals: Vitals, step: int, timeout: int) -> str | None:
    """What is wrong with the rank, if it is to blame. Before any step, it may take its time."""
    activity, silent, stopped = vitals
    if not timeout:
        return None
    if stopped >= min(timeout, STOPPED_SECONDS):
        return f"stopped by a signal for {stopped:.0f} s"
    if step and activity == Activity.WORKING and silent >= timeout:
        return f"no progress for {silent:.0f} s after step {step}"
    is_starting = activity in (Activity.BUILDING, Activity.RESTORING)
    if step and is_starting and silent >= max(timeout, BUILD_SECONDS):
        return f"not ready to train {silent:.0f} s after its restart"
    return None


def missed_abort(beat: Heartbeat, now: float, owed_since: float) -> bool:
    """A rank that is at work will get to the abort by itself."""
    is_waiting = beat.activity == Activity.WAITING_FOR_PEERS
    blocked = now - max(owed_since, beat.beat_at) if is_waiting else 0
    return max(blocked, now - (beat.abort_began_at or now)) >= ABORT_SECONDS


def missed_handover(
    beat: Heartbeat, activity: Activity, now: float, asked_at: float, *, is_hung: bool, on_gpu: bool
) -> bool:
    """A rank that is at work may be in a long commit, which the hand-over waits for.

    On a GPU one that does not even hear the request is stuck with the GIL behind a dead collective.
    """
    if beat.copied_at >= asked_at:
        return now - beat.copied_at >= COPY_SECONDS
    if is_hung:
        return now - asked_at >= HUNG_HANDOVER_SECONDS
    if on_gpu and beat.heard_at < asked_at:
        return now - asked_at >= COPY_SECONDS
    return activity != Activity.WORKING and now - max(asked_at, beat.beat_at) >= COPY_SECONDS
