"""How a run's folder keeps the workers' output. It needs only the standard library.

Each attempt of each worker has numbered files, whose lines start with their time.
"""

import re
from typing import NamedTuple

FOLDER = "logs"
VARIABLE = "LOCKSTEP_LOG_TAG"
"""Set in a pod that is to keep its output, to its job's tag."""
FILE = re.compile(r"worker-(\d+)_attempt-(\d+)_job-(\w+)\.\d+\.log")

_CURSOR_UP = re.compile(r"\x1b\[\d*A\r?$")


class Source(NamedTuple):
    """One attempt of one worker. Several jobs may have continued the same run."""

    job: str
    worker: int
    attempt: int

    def file(self, number: int) -> str:
        name = f"worker-{self.worker}_attempt-{self.attempt}_job-{self.job}.{number:06}.log"
        return f"{FOLDER}/{name}"


def job_tag(uid: str) -> str:
    return uid.replace("-", "")[:8]


def source_of(name: str) -> Source | None:
    found = FILE.fullmatch(name)
    return Source(found[3], int(found[1]), int(found[2])) if found else None


def last_state(line: str) -> str:
    """A progress bar redraws its line, and only what it drew last is of use."""
    return line.rstrip("\r").rpartition("\r")[2]


def is_redrawn(line: str) -> bool:
    """Whether it is one state of an inner progress bar, which ends by moving the cursor back up."""
    return _CURSOR_UP.search(line) is not None
