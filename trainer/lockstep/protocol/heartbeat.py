"""A process's signs of life, in memory that it shares with its agent.

Writing them costs no system call, and reading them works when the process is stopped or dead.
"""

import ctypes
import enum
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.protocol.shared_file import SharedFile

STACKS_OFFSET = 4096
"""From here on, the heartbeat's file takes faulthandler's dumps. A full pipe would block those."""


class Activity(enum.IntEnum):
    """What a rank is doing. Only `WORKING`, `BUILDING` and `RESTORING` can be its own hang."""

    IDLE = 0
    WORKING = 1
    WAITING_FOR_PEERS = 2
    WAITING_FOR_STORAGE = 3
    BUILDING = 4
    """A recipe is being built, or a script has not yet come to its first step."""
    RESTORING = 5
    EXITING = 6
    WAITING_FOR_TRANSFER = 7
    """It may take any time, since the transport itself gives up on silence."""


class Heartbeat(ctypes.Structure):
    """The rank writes it, and its agent reads it. Times are those of `time.monotonic`."""

    activity: int
    beat_at: float
    beats: int
    """How often a script has reported anything, or taken a batch."""
    seen_waiting_at: float
    """When a script was last seen in one of its own collectives."""
    stuck_since: float
    """Since when a script has been at one instruction with its GPU busy; otherwise 0."""
    step: int
    step_at: float
    has_updated: bool
    """Whether one of torch's optimizers has taken a step in a script."""
    work_seconds: float
    """What a step takes this rank, without the wait for its peers."""
    abort_began_at: float
    """While an abort of NCCL is under way; otherwise 0."""
    copied_at: float
    """When copying or checksumming the state last made progress."""
    heard_at: float
    """When it last took a message from its agent, which it cannot while a thread keeps the GIL."""

    _fields_ = (
        ("activity", ctypes.c_int64),
        ("beat_at", ctypes.c_double),
        ("beats", ctypes.c_int64),
        ("seen_waiting_at", ctypes.c_double),
        ("stuck_since", ctypes.c_double),
        ("step", ctypes.c_int64),
        ("step_at", ctypes.c_double),
        ("has_updated", ctypes.c_bool),
        ("work_seconds", ctypes.c_double),
        ("abort_began_at", ctypes.c_double),
        ("copied_at", ctypes.c_double),
        ("heard_at", ctypes.c_double),
    )

    @classmethod
    def in_file(cls, file: SharedFile) -> "Heartbeat":
        return cls.from_buffer(mmap.mmap(file.descriptor, ctypes.sizeof(cls)))

    def beat(self, activity: Activity = Activity.WORKING) -> None:
        # In this order, or a reader could take the end of a long wait for a long hang.
        self.beat_at = time.monotonic()
        self.activity = activity

    def note_copy(self) -> None:
        self.copied_at = time.monotonic()

    def commit(self, step: int, work_seconds: float) -> None:
        self.step = step
        self.step_at = time.monotonic()
        self.work_seconds = work_seconds

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        """Afterwards the rank is at work, or goes on building or restoring."""
        is_starting = self.activity in (Activity.BUILDING, Activity.RESTORING)
        after = Activity(self.activity) if is_starting else Activity.WORKING
        self.beat(activity)
        try:
            yield
        finally:
            self.beat(after)
