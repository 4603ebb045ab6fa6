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
from lockstep.results.mirror import Mirror
from lockstep.results.stores import FolderStore, Store
from lockstep.storage import fences, history
from lockstep_api.results import DROPPED, WORKDIR, ResultsSettings

PULL_SECONDS = 60
"""How long a new pod waits for a store that does not answer, before it starts without its files."""
_LOOK_SECONDS = 1
_LOOK_SHARE = 0.02  # of the time, however many files an image has in its working directory
_CHECK_SECONDS = 10
_RETRY_SECONDS = 0.5
# A results pod may still be starting, or being replaced.
_QUIET_SECONDS = 30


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
        job_uid = settings.job_uid
        self.is_resumable = settings.is_resumable
        self.generation = 0
        self.trouble: str | None = None
        self._store = store
        self._markers = re.compile(rf".*/files_generation-(\d+)_pod-.*_job-{re.escape(job_uid)}")
        self._suffix = f"pod-{pod}_job-{job_uid}"
        self._marker: str | None = None
        self._checked_at = 0.0
        self._failing_since: float | None = None
        self._pull_trouble: str | None = None
        self._dropped: list[str] = []
        self._mirrors: list[Mirror] = []
        self._workdir: Mirror | None = None
        if workdir:
            skips = scanning.skips_in_workdir(settings.volumes, os.path.expanduser("~"))
            self._workdir = Mirror(workdir, skips, store, lambda name: f"{WORKDIR}/{name}")
            self._mirrors.append(self._workdir)
        if run_folder:
            self._run_folder = run_folder
            skips = scanning.skips_in_run_folder(run_folder)
            self._mirrors.append(Mirror(run_folder, skips, store, self._name_in_run))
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
        if settings.address:
            client = ResultsClient(settings.address, secret)
            return cls(settings, client, pod, workdir, Path(run_dir))
        return cls(settings, FolderStore(run_dir), pod, workdir, None) if workdir else None

    @property
    def has_files(self) -> bool:
        """Whether the script has written to its working directory."""
        return self._workdir is not None and self._workdir.has_files

    def look(self) -> Future[None]:
        """Brings `has_files` up to date."""

        def look() -> None:
            if self._workdir:
                self._workdir.look()

        return self._request(look)

    def push(self, patience: float) -> Future[None]:
        """Sends all that has been written. A store that fails is tried again for that long."""

        def push() -> None:
            self.trouble = self._insist(self._push_everything, patience) or self._lasting_trouble()

        return self._request(push)

    def pull(self) -> Future[None]:
        """Fills the working directory with what earlier pods, and other workers, wrote to it."""

        def pull() -> None:
            if (workdir := self._workdir) and (
                cause := self._insist(lambda: workdir.pull(WORKDIR), PULL_SECONDS)
            ):
                self._pull_trouble = f"a pod started without the files of earlier ones: {cause}"
                self.trouble = self._pull_trouble

        return self._request(pull)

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
                self._push_in_background()
                pause = min(max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOK_SHARE), 30)
            else:
                if done.set_running_or_notify_cancel():
                    work()
                    done.set_result(None)

    def _insist(self, work: Callable[[], None], patience: float) -> str | None:
        """Returns the cause if it still fails after that long."""
        failing_since = None
        while True:
            try:
                work()
            except Exception as error:  # the stores' libraries have no common base
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since >= patience:
                    return str(error).strip().partition("\n")[0] or type(error).__name__
                time.sleep(_RETRY_SECONDS)
            else:
                return None

    def _push_in_background(self) -> None:
        if cause := self._insist(lambda: self._push(everything=False), 0):
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since >= _QUIET_SECONDS:
                self.trouble = cause
        else:
            self._failing_since = None
            self.trouble = self._lasting_trouble()

    def _push_everything(self) -> None:
        self._push(everything=True)

    def _push(self, *, everything: bool) -> None:
        has_news = any([mirror.look() for mirror in self._mirrors])  # noqa: C419
        is_due = everything or time.monotonic() - self._checked_at >= _CHECK_SECONDS
        if not (has_news or (is_due and self._marker)) or not self._claim():
            return
        is_complete = all([one.push(everything=everything) for one in self._mirrors])  # noqa: C419
        stored = {name for mirror in self._mirrors for name in mirror.stored_names}
        dropped = (name.removeprefix(f"{DROPPED}/") for name in self._store.versions(DROPPED))
        self._dropped = sorted(stored.intersection(dropped))
        if everything and not is_complete:
            raise OSError("files are still being written")

    def _claim(self) -> bool:
        """False if later pods have taken over."""
        markers = self._store.versions(fences.DIRECTORY)
        self._checked_at = time.monotonic()
        generation = self.generation
        if any(int(m[1]) > generation for m in map(self._markers.fullmatch, markers) if m):
            return False
        if self._marker and self._marker not in markers:
            for mirror in self._mirrors:
                mirror.forget_copies()
        marker = f"{fences.DIRECTORY}/files_generation-{generation}_{self._suffix}"
        if marker not in markers:
            self._store.put(marker, io.BytesIO(), 0, None)
            earlier, self._marker = self._marker, marker
            if earlier in markers:
                self._store.remove_file(earlier)
        self._marker = marker
        return True

    def _lasting_trouble(self) -> str | None:
        if self._dropped:
            more = f" and {len(self._dropped) - 1} more" * (len(self._dropped) > 1)
            return (
                f"the results pod had no room for {self._dropped[0]}{more}: set spec.storage, or"
                " raise the chart's results.size"
            )
        if crowded := [folder for mirror in self._mirrors for folder in mirror.crowded]:
            return (
                f"{crowded[0]} has more than {scanning.MAX_FILES} files, and is not kept: pack"
                " them into an archive, or write them to a mounted claim"
            )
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
