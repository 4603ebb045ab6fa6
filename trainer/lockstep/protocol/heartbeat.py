"""A rank's signs of life, in memory that it shares with its agent.

Writing them costs no system call, and reading them works when the rank is stopped or dead.
"""

import ctypes
import enum
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Activity(enum.IntEnum):
    """What a rank is doing. Only `WORKING` and `BUILDING` can be its own hang."""

    IDLE = 0
    WORKING = 1
    WAITING_FOR_PEERS = 2
    WAITING_FOR_STORAGE = 3
    BUILDING = 4
    EXITING = 5


class Heartbeat(ctypes.Structure):
    """The rank writes it, and its agent reads it. Times are those of `time.monotonic`."""

    activity: int
    beat_at: float
    step: int
    step_at: float
    work_seconds: float
    abort_began_at: float
    """While an abort of NCCL is under way; otherwise 0."""
    copied_at: float
    """When a hand-over last made progress. 0 until one has begun."""

    _fields_ = (
        ("activity", ctypes.c_int64),
        ("beat_at", ctypes.c_double),
        ("step", ctypes.c_int64),
        ("step_at", ctypes.c_double),
        ("work_seconds", ctypes.c_double),
        ("abort_began_at", ctypes.c_double),
        ("copied_at", ctypes.c_double),
    )

    def beat(self, activity: Activity = Activity.WORKING) -> None:
        # In this order, or a reader could take the end of a long wait for a long hang.
        self.beat_at = time.monotonic()
        self.activity = activity

    def commit(self, step: int, work_seconds: float) -> None:
        self.step, self.step_at, self.work_seconds = step, time.monotonic(), work_seconds

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        self.beat(activity)
        try:
            yield
        finally:
            self.beat()
