"""Keeps workers' output in the run's folder, so that it outlives their pods."""

import contextlib
import io
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from lockstep.results.bounded_log import BoundedLog
from lockstep.results.stores import Store, TooLarge
from lockstep.results.sync import store_of_pod
from lockstep_api import logs

_FLUSH_SECONDS = 2
# A job of many workers writes less often.
_FILES_PER_SECOND = 20
# The longest that a store which is down, or a results pod that is starting, delays an exit.
_LAST_FLUSH_SECONDS = 10
_RETRY_SECONDS = 0.5
_DRAIN_SECONDS = 1


class LogKeeper:
    """Any thread may add to it, and none waits for the store."""

    def __init__(self, store: Store, workers: int) -> None:
        self._store = store
        self._pause = max(_FLUSH_SECONDS, workers / _FILES_PER_SECOND)
        self._logs = defaultdict[logs.Source, BoundedLog](BoundedLog)
        self._lock = threading.Lock()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, name="logs", daemon=True)
        self._thread.start()

    def add(self, source: logs.Source, data: bytes, stream: int = 1) -> None:
        with self._lock:
            self._logs[source].add(data, stream)

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join(_LAST_FLUSH_SECONDS)

    def _keep_flushing(self) -> None:
        while not self._is_closing.wait(self._pause):
            self._flush()
        until = time.monotonic() + _LAST_FLUSH_SECONDS
        while isinstance(self._flush(), ConnectionError) and time.monotonic() < until:
            time.sleep(_RETRY_SECONDS)

    def _flush(self) -> Exception | None:
        with self._lock:
            changes = [(source, log, log.changes()) for source, log in self._logs.items()]
        try:
            for source, log, files in changes:
                for number, content in sorted(files.items()):
                    self._write(source.file(number), content)
                    with self._lock:
                        log.note_stored(number, content)
        except Exception as error:  # the stores' libraries have no common base
            return error
        return None

    def _write(self, name: str, content: bytes | None) -> None:
        with contextlib.suppress(TooLarge):
            if content is None:
                self._store.remove_file(name)
            else:
                self._store.put(name, io.BytesIO(content), len(content), None)


def _pass_on(reading: int, original: int, keeper: LogKeeper, source: logs.Source) -> None:
    with open(original, "wb", closefd=False) as stream:
        while data := os.read(reading, 65536):
            keeper.add(source, data, original)
            with contextlib.suppress(OSError):
                stream.write(data)
                stream.flush()


@contextlib.contextmanager
def keeping_output(secret: bytes) -> Iterator[None]:
    """In a pod: what this process and its children write still goes to the kubelet, and is kept."""
    if not (tag := os.environ.pop(logs.VARIABLE, None)):
        yield
        return
    source = logs.Source(tag, int(os.environ["NODE_RANK"]), int(os.environ["LOCKSTEP_ATTEMPT"]))
    workers = os.environ.get("PET_NNODES", "")
    keeper = LogKeeper(store_of_pod(secret), int(workers) if workers.isdecimal() else 1)
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    readers = []
    for stream, original in originals.items():
        reading, writing = os.pipe()
        os.dup2(writing, stream)
        os.close(writing)
        arguments = reading, original, keeper, source
        readers.append(threading.Thread(target=_pass_on, args=arguments, daemon=True))
        readers[-1].start()
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream, original in originals.items():
            os.dup2(original, stream)
        until = time.monotonic() + _DRAIN_SECONDS  # a child that lives on keeps the pipes open
        for reader in readers:
            reader.join(max(until - time.monotonic(), 0))
        keeper.close()
