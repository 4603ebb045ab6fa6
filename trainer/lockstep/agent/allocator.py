"""Decides where each copy of a state goes: into memory if there is room, or else onto the disk.

Room is what the pod's limit leaves once training is at its peak. That peak is measured, and the
workers tell each other, so that a new pod knows it before its own ranks have started.
"""

import errno
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection

from lockstep.agent import host_memory
from lockstep.protocol.rank_messages import NeedsRoom
from lockstep.protocol.shared_file import SMALL_BYTES, SharedFile
from lockstep_api import SPILL_VARIABLE
from lockstep_api.job import Assignment

# Kept free: for the agent's buffers, and for a later step that takes more than the earlier ones.
_MARGIN_BYTES = 128 * 2**20
_MARGIN_OF_PEAK = 0.1
# In a pod it is larger, since the kubelet evicts pods once less than 15% of their disk is free.
_MARGIN_OF_DISK = {False: 0.02, True: 0.2}
# Before any step, each rank is taken to grow by this many times its state: on CPUs, and on GPUs.
_UNKNOWN_GROWTH = {False: 4, True: 1}
_SAMPLE_SECONDS = 1

_SPILLS = (
    "copies of the training state go through the disk, which is slower: to keep them in memory,"
    " raise the memory limit by {}"
)
_CANNOT_RESTORE = "loading the shards after a fault needs {} more memory: raise the memory limit"
_NO_ROOM = (
    "the copies of the training state need {} more than the pod's memory and disk have room for:"
    " raise the memory limit by that, or give {} a larger disk"
)


def _amount(nbytes: float) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{-(-nbytes // 2**20):.0f} MiB"


class Allocator:
    """Makes every large file of a worker, for its ranks too. Any thread may call it."""

    def __init__(self, job: Assignment, notice: Callable[[str], None]) -> None:
        self._job = job
        self._folder = os.environ.get(SPILL_VARIABLE) or tempfile.gettempdir()
        self._is_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        self._notice = notice
        self._lock = threading.Lock()
        self._files = weakref.WeakSet[SharedFile]()
        self.pids: Callable[[], list[int]] = list
        """Gives those of the training processes."""
        self.peak_bytes = 0
        """Of this worker. 0 until one of its ranks has taken a step."""
        self.job_peak_bytes = 0
        self.has_run_out = False
        """Whether the job's last failure was for lack of memory."""
        self.shortage: str | None = None
        """Why some copy could not be made, and how much is missing."""
        self._has_said_so = False

    def _memory_room(self, nbytes: int) -> float:
        """For a state of that size, which matters only while the peak is unknown."""
        now = host_memory.usage(self.pids())
        if peak := max(self.peak_bytes, self.job_peak_bytes):
            peak = max(peak, now.peak)
        elif self.has_run_out:
            return 0
        else:
            peak = now.peak + nbytes * self._job.processes * _UNKNOWN_GROWTH[self._job.uses_gpus]
        promised = sum(file.unwritten_bytes for file in self._files if not file.is_spilled)
        margin = _MARGIN_BYTES + _MARGIN_OF_PEAK * peak
        # The workers of a local run all see the same free memory, and all want it at once.
        available = now.available / (1 if self._is_pod else self._job.spec.get("workers", 1))
        return available - (peak - now.used) - promised - margin

    def _disk_room(self) -> float:
        try:
            if not SharedFile.on_disk(self._folder).is_spilled:
                return 0  # a tmpfs
            disk = shutil.disk_usage(self._folder)
        except OSError:
            return 0
        promised = sum(file.unwritten_bytes for file in self._files if file.is_spilled)
        margin = _MARGIN_OF_DISK[self._is_pod]
        return disk.free - margin * (disk.used + disk.free) - promised

    def new_file(self, nbytes: int, *, is_vital: bool = False) -> SharedFile:
        """Of that size. Raises OSError if it fits nowhere, unless it is worth an OOM kill."""
        if nbytes <= SMALL_BYTES:
            (file := SharedFile.in_memory()).resize(nbytes)
            return file
        with self._lock:
            memory = self._memory_room(nbytes)
            if nbytes > memory and nbytes <= self._disk_room():
                file = SharedFile.on_disk(self._folder)
            elif nbytes <= memory or is_vital or self._fits_for_now(nbytes):
                file = SharedFile.in_memory()
            else:
                problem = f"no room for a copy of {_amount(nbytes)}, in memory or in {self._folder}"
                raise OSError(errno.ENOSPC, problem)
            file.resize(nbytes)
            self._files.add(file)
        return file

    def _fits_for_now(self, nbytes: int) -> bool:
        """A mere guess at the peak must not keep a job from starting."""
        is_guess = not (self.peak_bytes or self.job_peak_bytes)
        return is_guess and nbytes <= host_memory.usage([]).available - _MARGIN_BYTES

    def buffer_bytes(self) -> float:
        """What an upload or a download may take. Part of the margin is meant for that."""
        with self._lock:
            return (self._memory_room(0) + _MARGIN_BYTES) / 2

    def judge(self, needs: NeedsRoom, held: Collection[SharedFile]) -> None:
        """After a round's first step. `held` are the copies that take some of the room already."""
        with self._lock:
            if not self.peak_bytes:
                threading.Thread(target=self._keep_sampling, daemon=True).start()
            self._sample()
            now = host_memory.usage(self.pids())
            self.peak_bytes = max(self.peak_bytes, now.used + needs.restoring_bytes)
            memory = self._memory_room(0) + sum(one.size for one in held if not one.is_spilled)
            disk = self._disk_room() + sum(one.size for one in held if one.is_spilled)
        if needs.nbytes <= SMALL_BYTES:
            return
        beyond_memory = needs.copies * needs.nbytes - memory
        on_disk = max(disk, 0) // needs.nbytes
        missing = beyond_memory - on_disk * needs.nbytes if on_disk < needs.copies else 0
        if missing > 0:
            self.shortage = _NO_ROOM.format(_amount(missing), self._folder)
        elif needs.restoring_bytes > now.available:
            missing = needs.restoring_bytes - now.available + _MARGIN_BYTES
            self.shortage = _CANNOT_RESTORE.format(_amount(missing))
        else:
            self.shortage = None
            if beyond_memory > 0 and not self._has_said_so:
                self._has_said_so = True
                self._notice(_SPILLS.format(_amount(beyond_memory)))

    def _sample(self) -> None:
        self.peak_bytes = max(self.peak_bytes, host_memory.usage(self.pids()).peak, 1)

    def _keep_sampling(self) -> None:
        while True:
            time.sleep(_SAMPLE_SECONDS)
            self._sample()
