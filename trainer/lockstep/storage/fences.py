"""Fencing: which checkpoints belong to the run, when an earlier writer may still be writing.

Each writer leaves a marker with the step at which it took over. Whatever an earlier writer saved
beyond that step is a branch that the run did not follow.
"""

import re
import threading
from collections.abc import Iterable
from typing import NamedTuple

from lockstep.errors import BadInput
from lockstep.storage.folder import Folder

DIRECTORY = ".writers"
_MARKER = re.compile(r"run-(\d+)_generation-(\d+)_round-(\d+)_step-(\d+)_job-(.+)")

Term = tuple[int, int, int]
"""The run (a job's number in this folder), the roster's generation, and the round."""


class Author(NamedTuple):
    """Who is writing: a job, in one of its rounds."""

    job_uid: str
    generation: int
    round: int


class Fence(NamedTuple):
    """A writer's marker: its term, and the step at which it took over."""

    term: Term
    step: int
    job_uid: str

    @property
    def file(self) -> str:
        return f"{DIRECTORY}/{term_name(self.term)}_step-{self.step}_job-{self.job_uid}"


def term_name(term: Term) -> str:
    return "run-{}_generation-{}_round-{}".format(*term)


def read_fences(folder: Folder) -> list[Fence]:
    return parse(folder.names(DIRECTORY))


def parse(file_names: Iterable[str]) -> list[Fence]:
    """The markers among them, oldest first."""
    matches = filter(None, map(_MARKER.fullmatch, file_names))
    return sorted(Fence((int(m[1]), int(m[2]), int(m[3])), int(m[4]), m[5]) for m in matches)


def term_of(folder: Folder, author: Author) -> Term:
    fences = read_fences(folder)
    ours = [fence.term[0] for fence in fences if fence.job_uid == author.job_uid]
    run = ours[-1] if ours else 1 + max((fence.term[0] for fence in fences), default=0)
    return run, author.generation, author.round


def write_fence(folder: Folder, author: Author, step: int) -> Fence:
    fence = Fence(term_of(folder, author), step, author.job_uid)
    folder.write(fence.file, b"")
    return fence


class Tenure:
    """One round's claim to be the folder's writer."""

    def __init__(self, folder: Folder, author: Author, step: int) -> None:
        self._folder = folder
        self.author = author
        self._step = step
        self._lock = threading.Lock()
        self._fence: Fence | None = None

    def check(self) -> tuple[Fence, list[Fence]]:
        """Its own fence, which it writes if that is missing, and all that there are."""
        folder = self._folder
        with self._lock:
            ours = self._fence = self._fence or write_fence(folder, self.author, self._step)
        found = read_fences(folder)
        is_gone = ours not in found
        last = found[-1] if found else ours
        if last.term[0] > ours.term[0] or (is_gone and last.job_uid != ours.job_uid):
            raise taken_over(folder)
        if is_gone and last <= ours:
            folder.write(ours.file, b"")
            found.append(ours)
        return ours, found


def taken_over(folder: Folder) -> BadInput:
    return BadInput(f"another job has taken over {folder.location}")


def is_followed(term: Term, step: int, fences: list[Fence]) -> bool:
    return all(step <= fence.step for fence in fences if fence.term > term)
