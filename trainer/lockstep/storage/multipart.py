"""Moves a large file to an object store and back in parts: several at once, each with retries.

The stores' file objects send one part at a time, and fail with any. Their `put_file` wants a path.
"""

import collections
import contextlib
import functools
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import fsspec.asyn

from lockstep.protocol import pieces
from lockstep.storage import object_stores
from lockstep.storage.background import in_background

Result = TypeVar("Result")
Progress = Callable[[float], None]
"""Is told of each step forward, and how many seconds the next may take on a slow link."""

PART_BYTES = 8 * 2**20
_MAX_PARTS = 10_000  # S3's limit, and the lowest
_MAX_AT_ONCE = 10  # as in boto3
_COPIES_OF_A_PART = 2  # ours, and the library's
_SLOWEST_BYTES_PER_SECOND = 2e6
_RETRY_SECONDS = 0.2, 1, 3, 10, 15
_MAX_COMPOSED = 32  # Google's limit


class Source(Protocol):
    """A stream that gives fewer bytes than were asked for only at its end."""

    def read(self, size: int, /) -> bytes: ...


def ignore_progress(seconds: float) -> None:
    pass


def seconds_for(nbytes: int) -> float:
    return nbytes / _SLOWEST_BYTES_PER_SECOND


class _Parts(Protocol):
    """One upload. The object appears whole, with `complete`."""

    def put(self, number: int, data: bytes) -> Any:
        """From any thread. The numbers begin at 1. Returns what `complete` needs of the part."""

    def complete(self, parts: list[Any]) -> None: ...
    def clean_up(self) -> None:
        """Removes the parts that are left, whether or not it was completed."""


class _S3Parts:
    def __init__(self, fs: Any, url: str) -> None:
        bucket, key, _ = fs.split_path(url)
        begun = fs.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        self._call = functools.partial(
            fs.call_s3, Bucket=bucket, Key=key, UploadId=begun["UploadId"]
        )
        self._is_complete = False

    def put(self, number: int, data: bytes) -> Any:
        answer = self._call("upload_part", PartNumber=number, Body=data)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def complete(self, parts: list[Any]) -> None:
        _with_retries(self._call, "complete_multipart_upload", MultipartUpload={"Parts": parts})
        self._is_complete = True

    def clean_up(self) -> None:
        if not self._is_complete:
            self._call("abort_multipart_upload")


class _AzureBlocks:
    def __init__(self, fs: Any, url: str) -> None:
        container, name, _ = fs.split_path(url)
        self._blob = fs.service_client.get_blob_client(container, name)
        self._run = functools.partial(fsspec.asyn.sync, fs.loop)

    def put(self, number: int, data: bytes) -> Any:
        self._run(self._blob.stage_block, id := uuid.uuid4().hex, data)
        return id

    def complete(self, parts: list[Any]) -> None:
        metadata = {"is_directory": "false"}
        _with_retries(self._run, self._blob.commit_block_list, parts, metadata=metadata)

    def clean_up(self) -> None:
        """Azure drops uncommitted blocks by itself."""


class _GoogleComponents:
    """Hidden objects beside the file, which are then composed, as `gcloud storage cp` does."""

    def __init__(self, fs: Any, url: str) -> None:
        self._fs = fs
        self._url = url
        folder, _, name = url.rpartition("/")
        self._prefix = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}"
        self._made: set[str] = set()

    def put(self, number: int, data: bytes) -> Any:
        self._made.add(url := f"{self._prefix}.{number}.tmp")
        self._fs.pipe_file(url, data)
        return url

    def complete(self, parts: list[Any]) -> None:
        while len(parts) > _MAX_COMPOSED:
            starts = range(0, len(parts), _MAX_COMPOSED)
            groups = [parts[start : start + _MAX_COMPOSED] for start in starts]
            parts = [f"{group[0]}.tmp" for group in groups]
            self._made.update(parts)
            pieces.in_parallel(self._compose, zip(parts, groups, strict=True), _MAX_AT_ONCE)
        self._compose((self._url, parts))

    def _compose(self, task: tuple[str, list[str]]) -> None:
        _with_retries(self._fs.merge, *task)

    def clean_up(self) -> None:
        def remove(url: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                _with_retries(self._fs.rm_file, url)

        pieces.in_parallel(remove, self._made, _MAX_AT_ONCE)


_UPLOADS: dict[str, Callable[[Any, str], _Parts]] = {
    "s3fs": _S3Parts,
    "adlfs": _AzureBlocks,
    "gcsfs": _GoogleComponents,
}


def _with_retries(call: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    for seconds in _RETRY_SECONDS:
        try:
            return call(*arguments, **options)
        except Exception as error:  # the stores' libraries have no common base
            is_final = isinstance(error, FileNotFoundError | PermissionError)
            if is_final or object_stores.is_refusal(error):
                raise
        time.sleep(seconds)
    return call(*arguments, **options)


def _at_once(part_bytes: int, memory: float) -> int:
    return int(min(max(memory / (_COPIES_OF_A_PART * part_bytes), 1), _MAX_AT_ONCE))


def upload(
    fs: Any, url: str, source: Source, size: int, memory: float, on_progress: Progress
) -> None:
    """`size` need only be about right. The parts on their way take at most that much `memory`."""
    # All but the last are of one size, as some stores demand. A source may have grown a little.
    part_bytes = max(PART_BYTES, size * 11 // 10 // _MAX_PARTS)
    first = source.read(part_bytes)
    on_progress(seconds_for(len(first)))
    if len(first) < part_bytes:
        fs.pipe_file(url, first)
        return
    threads = _at_once(part_bytes, memory)
    parts = _UPLOADS[object_stores.package_of(url)](fs, url)
    done: dict[int, Any] = {}
    telling = threading.Lock()

    def put(part: tuple[int, bytes]) -> None:
        done[part[0]] = _with_retries(parts.put, *part)
        with telling:
            on_progress(seconds_for(threads * part_bytes))

    try:
        on_progress(seconds_for(threads * part_bytes))
        rest = iter(functools.partial(source.read, part_bytes), b"")
        pieces.in_parallel(put, enumerate(itertools.chain([first], rest), 1), threads)
        on_progress(len(done) / 10)  # the store has work of its own to do for each
        parts.complete([done[number] for number in sorted(done)])
    finally:
        with contextlib.suppress(Exception):
            parts.clean_up()


def download(fs: Any, url: str, size: int, memory: float) -> Iterator[bytes]:
    """The file's parts in order, with the next few on their way."""
    if size <= PART_BYTES:
        yield fs.cat_file(url)
        return
    coming = collections.deque[Future[bytes]]()
    for start in range(0, size, PART_BYTES):
        end = min(start + PART_BYTES, size)
        read = functools.partial(_with_retries, fs.cat_file, url, start=start, end=end)
        coming.append(in_background(read))
        if len(coming) >= _at_once(PART_BYTES, memory):
            yield coming.popleft().result()
    while coming:
        yield coming.popleft().result()
