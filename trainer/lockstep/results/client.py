"""A worker's calls to its job's results pod."""

import contextlib
import hmac
import http.client
import json
import shutil
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from lockstep.results.stores import TooLarge
from lockstep.storage.version import Version

SIZE_HEADER = "Lockstep-Size"
WRITTEN_HEADER = "Lockstep-Written-At"
PIECE_BYTES = 1024 * 1024
SILENCE_SECONDS = 30
_CONNECT_SECONDS = 2


def authorization(secret: bytes) -> str:
    """Derived from the job's secret, so that whoever overhears it cannot call an agent."""
    return f"Bearer {hmac.digest(secret, b'results', 'sha256').hex()}"


class ResultsClient:
    """A `Store`, whose other end is `results.server`."""

    def __init__(self, address: tuple[str, int], secret: bytes) -> None:
        self._address = address
        self._authorization = authorization(secret)

    def versions(self, directory: str) -> dict[str, Version]:
        with self._call("GET", f"{directory}/") as response:
            return {name: Version(*fields) for name, fields in json.load(response).items()}

    def put(self, name: str, source: BinaryIO, size: int, written_at: float | None) -> Version:
        if size > PIECE_BYTES:
            # Asks first, or a refusal would show only as a broken connection.
            with self._call("POST", name, headers={SIZE_HEADER: str(size)}):
                pass
        headers = {"Content-Length": str(size)}
        if written_at is not None:
            headers[WRITTEN_HEADER] = str(written_at)
        with self._call("PUT", name, source, headers) as response:
            return Version(*json.load(response))

    def download(self, name: str, target: Path) -> None:
        with self._call("GET", name) as response, target.open("wb") as stream:
            shutil.copyfileobj(response, stream, PIECE_BYTES)
            if response.length:
                raise ConnectionResetError("the results pod hung up")

    def remove_file(self, name: str) -> None:
        with self._call("DELETE", name):
            pass

    @contextlib.contextmanager
    def _call(
        self,
        method: str,
        name: str,
        body: BinaryIO | None = None,
        headers: dict[str, str] | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection(
            *self._address, timeout=_CONNECT_SECONDS, blocksize=PIECE_BYTES
        )
        with contextlib.closing(connection):
            try:
                connection.connect()
            except OSError:
                raise ConnectionError("the job's results pod does not answer") from None
            assert connection.sock
            connection.sock.settimeout(SILENCE_SECONDS)
            headers = {"Authorization": self._authorization, **(headers or {})}
            connection.request(method, f"/{quote(name, errors='surrogateescape')}", body, headers)
            with connection.getresponse() as response:
                if response.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                    raise TooLarge
                if response.status == HTTPStatus.NOT_FOUND:
                    raise FileNotFoundError(name)
                if response.status != HTTPStatus.OK:
                    raise OSError(f"the job's results pod says: {response.reason}")
                yield response
