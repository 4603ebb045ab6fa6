"""The results pod: holds the files of a job that has no storage, until the job is deleted.

GET /FOLDER/    the versions of its files     PUT /FILE       stores it
GET /FILE       its content                   DELETE /FILE
POST /FILE      asks if a size would fit
"""

import argparse
import dataclasses
import hmac
import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote

from lockstep import web
from lockstep.results import client
from lockstep.results.disk import Disk
from lockstep.results.stores import TooLarge
from lockstep_api import RESULTS_PORT, SECRET_VARIABLE


def serve(listener: socket.socket, disk: Disk, secret: bytes) -> None:
    """In the background."""
    expected = client.authorization(secret).encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = client.SILENCE_SECONDS

        def _answer(self) -> None:
            name = unquote(self.path, errors="surrogateescape").removeprefix("/")
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
                self.send_error(HTTPStatus.UNAUTHORIZED)
            elif name.startswith("/") or ".." in name.split("/"):
                self.send_error(HTTPStatus.BAD_REQUEST)
            else:
                try:
                    self._act(name)
                except TooLarge:
                    self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
                except FileNotFoundError:
                    self.send_error(HTTPStatus.NOT_FOUND)
                except OSError as error:
                    self.send_error(HTTPStatus.INSUFFICIENT_STORAGE, error.strerror)

        do_GET = do_POST = do_PUT = do_DELETE = _answer

        def _act(self, name: str) -> None:
            if self.command == "GET" and self.path.endswith("/"):
                versions = disk.versions(name).items()
                self._reply({file: dataclasses.astuple(version) for file, version in versions})
            elif self.command == "GET":
                with (disk.root / name).open("rb") as file:
                    self._begin(os.fstat(file.fileno()).st_size)
                    shutil.copyfileobj(file, self.wfile, client.PIECE_BYTES)
            elif self.command == "POST":
                disk.check_size(name, int(self.headers[client.SIZE_HEADER]))
                self._reply(None)
            elif self.command == "PUT":
                size = int(self.headers["Content-Length"])
                written_at = self.headers.get(client.WRITTEN_HEADER)
                at = None if written_at is None else float(written_at)
                self._reply(dataclasses.astuple(disk.put(name, size, self._body(size), at)))
            else:
                disk.remove(name)
                self._reply(None)

        def _body(self, size: int) -> Iterator[bytes]:
            while size:
                if not (piece := self.rfile.read(min(size, client.PIECE_BYTES))):
                    raise ConnectionResetError("the worker hung up")
                size -= len(piece)
                yield piece

        def _reply(self, answer: object) -> None:
            body = json.dumps(answer).encode()
            self._begin(len(body))
            self.wfile.write(body)

        def _begin(self, size: int) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            """Each file of each worker would be a line."""

    web.serve_http(listener, Handler)


def main() -> None:
    parser = argparse.ArgumentParser("lockstep.results.server")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--limit", type=int, required=True, help="in bytes")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 would ignore it
    disk = Disk(options.folder, options.limit)
    serve(web.listen("", RESULTS_PORT), disk, os.environ[SECRET_VARIABLE].encode())
    signal.pause()


if __name__ == "__main__":
    main()
