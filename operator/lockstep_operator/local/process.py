"""A worker as a local process tree, with what the kubelet would do for a pod."""

import codecs
import contextlib
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from io import BufferedIOBase
from pathlib import Path
from typing import cast

import psutil

from lockstep_api.report import Report
from lockstep_api.text import tail
from lockstep_operator.policy.model import Exit

_MAX_LINE = 65536
_TAIL_LINES = 80


class WorkerProcess:
    def __init__(
        self,
        command: list[str],
        *,
        cwd: Path,
        env: dict[str, str],
        inherit: list[int],
        relay: Callable[[list[str]], None],
        keep: Callable[[bytes], None],
    ) -> None:
        """`relay` gets its output as lines to show, and `keep` as it comes."""
        # A session of its own keeps Ctrl-C away from it, and marks all that it starts.
        self._process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            pass_fds=inherit,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.pid = self._process.pid
        self.exit: Exit | None = None
        self.delete_by: datetime | None = None
        self._offspring: set[psutil.Process] = set()
        self._last_lines: deque[str] = deque(maxlen=_TAIL_LINES)
        self._reader = threading.Thread(target=self._read, args=(relay, keep), daemon=True)
        self._reader.start()

    def _read(self, relay: Callable[[list[str]], None], keep: Callable[[bytes], None]) -> None:
        decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
        with cast(BufferedIOBase, self._process.stdout) as stream:
            while (data := stream.read1()) or rest:
                keep(data)
                text = rest + decoder.decode(data).replace("\r\n", "\n").replace("\r", "\n")
                *lines, rest = text.split("\n")
                if len(rest) > _MAX_LINE or not data:
                    lines, rest = [*lines, rest], ""
                if lines:
                    self._last_lines.extend(lines[-_TAIL_LINES:])
                    relay(lines)

    def terminate(self, grace_seconds: float) -> None:
        self.delete_by = datetime.now(UTC) + timedelta(seconds=grace_seconds)
        self._note_offspring()
        self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._note_offspring()
        self._process.kill()

    def _note_offspring(self) -> None:
        """Launchers start their children in new sessions, where only this link leads."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._offspring.update(psutil.Process(self.pid).children(recursive=True))

    def check(self, report_file: Path, job_uid: str) -> None:
        if self.exit:
            return
        if self.delete_by and datetime.now(UTC) > self.delete_by:
            self.kill()
        if (code := self._process.poll()) is None:
            return
        self._kill_remains()
        self._reader.join(1)
        report = Report.parse(report_file.read_bytes(), job_uid) if report_file.exists() else None
        self.exit = Exit(
            code=128 - code if code < 0 else code,
            at=datetime.now(UTC),
            reason="Killed" if code < 0 else "Error",
            message=tail("\n".join(self._last_lines)),
            report=report,
        )

    def _kill_remains(self) -> None:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process in self._offspring or os.getsid(process.pid) == self.pid:
                    process.kill()

    def end(self) -> None:
        if not self.exit:
            self.kill()
            self._process.wait()
            self._kill_remains()
