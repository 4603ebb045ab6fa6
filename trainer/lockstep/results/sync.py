"""Copies a worker's files in the background, and on request before a script starts or ends."""

import io
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from lockstep.results import scanning
from lockstep.results.client import ResultsClient
from lockstep.results.folder_store import FolderStore
from lockstep.results.mirror import Layout, Mirror
from lockstep.results.stores import Store
from lockstep.storage import fences, history
from lockstep_api import logs
from lockstep_api.results import DROPPED, PATIENCE_SECONDS, UPLOADS, WORKDIR, ResultsSettings

_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 1, 30
_LOOK_SHARE = 0.02  # of the time, however many files an image has in its working directory
_CHECK_SECONDS = 10
_RETRY_SECONDS = 0.5
# A results pod may still be starting, or being replaced.
_QUIET_SECONDS = 30
# What a results pod holds beside the files that a script wrote to the run's folder.
_LOCKSTEPS_OWN = re.compile(
    rf"({fences.DIRECTORY}|{DROPPED}|{UPLOADS}|{WORKDIR}(-[^/]*)?)/|checkpoints/step-\d+_run-"
    rf"|{logs.FOLDER}/{logs.FILE.pattern}"
)


def store_of_pod(secret: bytes) -> Store:
    """The job's results pod, or else its storage."""
    if (settings := ResultsSettings.read(os.environ)) and settings.address:
        return ResultsClient(settings.address, secret)
    return FolderStore(os.environ["LOCKSTEP_RUN_DIR"])


class ResultsSync:
    """One thread, which does one thing at a time. A failure never raises: it becomes `trouble`.

    Each pod leaves a marker in the store. If that is gone, so are its files, and it sends them
    again. If another pod's has a higher `generation`, this one has been replaced without knowing
    it, and sends nothing.
    """

    def __init__(
        self,
        settings: ResultsSettings,
        store: Store,
        pod: str,
        workdir: Path | None,
        run_folder: Path | None,
    ) -> None:
        self.generation = 0
        self.trouble: str | None = None
        self.needs_pull = settings.may_hold_files
        """Stays set until a pull has run to its end."""
        self._store = store
        self._pod = pod
        self._job_uid = settings.job_uid
        self._marker: str | None = None
        self._checked_at = 0.0
        self._failing_since: float | None = None
        self._pull_trouble: str | None = None
        self._dropped: list[str] = []
        self._mirrors: dict[str, Mirror] = {}
        if workdir:
            skips = scanning.skips_in_workdir(settings.volumes, os.path.expanduser("~"))
            layout = Layout(f"{settings.workdir}/")
            self._mirrors[layout.prefix] = Mirror(workdir, skips, store, layout, pod)
        if run_folder:
            self._run_folder = run_folder
            layout = Layout("", lambda name: not _LOCKSTEPS_OWN.match(name), self._name_in_run)
            skips = scanning.skips_in_run_folder(run_folder)
            self._mirrors[layout.prefix] = Mirror(run_folder, skips, store, layout, pod)
        self._requests: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]
        self._requests = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="results", daemon=True).start()

    @classmethod
    def from_environment(cls, secret: bytes, *, is_script: bool) -> Self | None:
        """None where nothing is lost with the pod, as in a local run or for a recipe's storage."""
        if (settings := ResultsSettings.read(os.environ)) is None:
            return None
        run_dir = os.environ["LOCKSTEP_RUN_DIR"]
        here = Path.cwd()
        is_kept = any(map(here.is_relative_to, [*settings.volumes, run_dir]))
        workdir = here if is_script and not is_kept else None
        pod = f"{os.environ['NODE_RANK']}-{os.environ['LOCKSTEP_ATTEMPT']}"
        if not (settings.address or workdir):
            return None
        run_folder = Path(run_dir) if settings.address else None
        return cls(settings, store_of_pod(secret), pod, workdir, run_folder)

    @property
    def has_files(self) -> bool:
        """Whether the store has, or is about to have, files of this pod that a new one needs."""
        return self._marker is not None and self._has_written

    @property
    def _has_written(self) -> bool:
        return any(mirror.has_files for mirror in self._mirrors.values())

    def push(self, patience: float) -> Future[None]:
        """Sends all that has been written. A store that fails is tried again for that long."""

        def push() -> None:
            cause = self._insist(lambda: self._push(everything=True), patience)
            self.trouble = cause or self._lasting_trouble()

        return self._request(push)

    def share(self) -> Future[None]:
        """As `push`, before the other workers pull. It is quick if they would get nothing."""

        def share() -> None:
            for mirror in self._mirrors.values():
                mirror.look()
            if self._has_written:
                self._insist(lambda: self._push(everything=True), PATIENCE_SECONDS * self.has_files)

        return self._request(share)

    def pull(self) -> Future[None]:
        """Fetches what earlier pods, and other workers, have written."""
        self.needs_pull = True
        return self._request(self._pull_or_move_aside)

    def _request(self, work: Callable[[], None]) -> Future[None]:
        done = Future[None]()
        self._requests.put((work, done))
        return done

    def _serve(self) -> None:
        pause: float = _LOOK_SECONDS
        while True:
            try:
                work, done = self._requests.get(timeout=pause)
            except queue.Empty:
                began = time.thread_time()
                if not self._insist(lambda: self._push(everything=False), 0):
                    self.trouble = self._lasting_trouble()
                affordable = (time.thread_time() - began) / _LOOK_SHARE
                pause = min(max(_LOOK_SECONDS, affordable), _LONGEST_LOOK_SECONDS)
            else:
                if done.set_running_or_notify_cancel():
                    work()
                    done.set_result(None)

    def _insist(self, work: Callable[[], None], patience: float) -> str | None:
        """Returns the cause if it still fails after that long, or when the next request comes."""
        until = None
        while True:
            try:
                work()
            except Exception as error:  # the stores' libraries have no common base
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
            else:
                self._failing_since = None
                return None
            now = time.monotonic()
            self._failing_since = self._failing_since or now
            if now - self._failing_since >= _QUIET_SECONDS:
                self.trouble = cause
            until = until or now + patience
            if now >= until or not self._requests.empty():
                return cause
            time.sleep(_RETRY_SECONDS)

    def _pull_or_move_aside(self) -> None:
        """A script that starts without its checkpoint must not overwrite that later."""

        def pull() -> None:
            if self._has_written:
                self._push(everything=True)  # or a new results pod would seem to have removed them
            for mirror in self._mirrors.values():
                mirror.pull()
            if self._has_written:
                self._claim()

        cause = self._insist(pull, PATIENCE_SECONDS)
        if cause and not self._requests.empty():
            return  # its round is over
        self.needs_pull = False
        if cause:
            aside = f"{WORKDIR}-{self._job_uid[:8]}-{self._pod}/"
            for prefix, mirror in self._mirrors.items():
                mirror.move_to(aside if prefix else f"{aside}run/")
            self._pull_trouble = (
                f"a pod started without its files ({cause}); its own are in {aside}"
            )
            self.trouble = self._pull_trouble

    def _push(self, *, everything: bool) -> None:
        mirrors = self._mirrors.values()
        news = [mirror.look() for mirror in mirrors]
        is_due = everything or time.monotonic() - self._checked_at >= _CHECK_SECONDS
        has_copies = self._marker or self._has_written
        is_first = self._marker is None
        if not (any(news) or (is_due and has_copies)) or not self._claim():
            return
        if is_first and not everything:
            return  # until the other workers have heard of `has_files`, no successor would pull
        are_complete = [mirror.push(everything=everything) for mirror in mirrors]
        stored = {name for mirror in mirrors for name in mirror.stored_names}
        dropped = (name.removeprefix(f"{DROPPED}/") for name in self._store.versions(DROPPED))
        self._dropped = sorted(stored.intersection(dropped))
        if everything and not all(are_complete):
            raise OSError("files are still being written")

    def _claim(self) -> bool:
        """False if later pods have taken over."""
        markers = self._store.versions(fences.DIRECTORY)
        self._checked_at = time.monotonic()
        generation = self.generation
        pattern = re.compile(rf".*/files_generation-(\d+)_pod-.*_job-{re.escape(self._job_uid)}")
        if any(int(found[1]) > generation for found in map(pattern.fullmatch, markers) if found):
            return False
        if self._marker and self._marker not in markers:
            for mirror in self._mirrors.values():
                mirror.forget_copies()
        name = f"files_generation-{generation}_pod-{self._pod}_job-{self._job_uid}"
        marker = f"{fences.DIRECTORY}/{name}"
        if marker not in markers:
            self._store.put(marker, io.BytesIO(), 0, None)
        earlier, self._marker = self._marker, marker
        if earlier != marker and earlier in markers:
            self._store.remove_file(earlier)
        return True

    def _lasting_trouble(self) -> str | None:
        mirrors = self._mirrors.values()
        if self._dropped:
            more = f" and {len(self._dropped) - 1} more" * (len(self._dropped) > 1)
            return (
                f"the results pod had no room for {self._dropped[0]}{more}: set spec.storage, or"
                " raise the chart's results.size"
            )
        if crowded := [folder for mirror in mirrors for folder in mirror.crowded]:
            return (
                f"{crowded[0]} has more than {scanning.MAX_FILES} files, and is not kept: pack"
                " them into an archive, or write them to a mounted claim"
            )
        if unreadable := [name for mirror in mirrors for name in mirror.unreadable]:
            return f"{min(unreadable)} cannot be read: check its permissions"
        return self._pull_trouble

    def _name_in_run(self, name: str) -> str:
        """Each pod that has been the writer has a part of the history, which a download joins."""
        written = self._run_folder / fences.DIRECTORY
        if name != history.FILE or not written.is_dir():
            return name
        if not (terms := fences.parse(os.listdir(written))):
            return name
        self._store.put(history.marker_name(terms[-1]), io.BytesIO(), 0, None)
        return history.segment_name(terms[-1], 1)
