"""What can be done with a job, wherever it runs."""

from __future__ import annotations

import abc
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep_client.errors import WaitTimeout

if TYPE_CHECKING:
    from lockstep_api.status import Status
    from lockstep_client.summary import Summary

POLL_SECONDS = 0.5
SHELL = "sh", "-c", "command -v bash > /dev/null && exec bash; exec sh"


class Run(abc.ABC):
    """What a job has made, or is making."""

    name: str

    @abc.abstractmethod
    def logs(
        self,
        *,
        follow: bool = False,
        worker: int | None = None,
        tail: int | None = None,
        timestamps: bool = False,
    ) -> Iterator[str]:
        """The lines of every worker and attempt, in the order of time, each with its label.

        With `follow` it goes on until the job ends. `tail` counts for each attempt of a worker.
        """

    @abc.abstractmethod
    def download(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        only: Sequence[str] = (),
        force: bool = False,
    ) -> list[Path]:
        """Copies the run's folder, or `only` those files of it. Returns the copies' paths."""

    @abc.abstractmethod
    def summary(self) -> Summary:
        """Its settings, its last metrics and its loss curve."""


class Job(Run):
    """A handle. Dropping it leaves the job as it is."""

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    @abc.abstractmethod
    def status(self) -> Status: ...

    def _status_in_watch(self) -> Status:
        return self.status()

    def watch(self, timeout: float | None = None) -> Iterator[Status]:
        """The status twice a second, up to and including the final one. Raises WaitTimeout."""
        began = time.monotonic()
        while True:
            yield (status := self._status_in_watch())
            if status.finished:
                return
            if timeout is not None and time.monotonic() - began >= timeout:
                how = status.line()
                raise WaitTimeout(f"{self.name} has not ended in {timeout:g} s; it is {how}")
            time.sleep(POLL_SECONDS)

    def wait(self, timeout: float | None = None) -> Status:
        """Until it has succeeded or failed, which the status says. Raises WaitTimeout."""
        return next(status for status in self.watch(timeout) if status.finished)

    @abc.abstractmethod
    def suspend(self, *, force: bool = False) -> Status:
        """Stops it between two steps, and waits until its workers have saved and gone.

        Without `force` it refuses a job that has nowhere to save its steps.
        """

    @abc.abstractmethod
    def resume(self) -> None:
        """Lets a suspended job go on."""

    @abc.abstractmethod
    def what_deletion_takes(self) -> str:
        """In words: which results would go with the job, and which would stay."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Stops and forgets it. Results that are not in its storage go too."""

    @abc.abstractmethod
    def execute(self, command: Sequence[str], *, worker: int = 0) -> int:
        """Runs a command beside that worker, on this process's streams. Returns its exit code."""
