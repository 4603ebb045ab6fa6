"""The process that serves a worker's reports, for as long as a reporting process lives."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from lockstep import web
from lockstep.reporting.board import Board, Update
from lockstep.reporting.client import VARIABLE, lock_presence
from lockstep_api.report import Report, ReporterSettings, termination_bytes

_LINGER_SECONDS = 2


class Watcher:
    """Listens to a worker's reporting processes, and answers the operator for them."""

    def __init__(self, settings: ReporterSettings) -> None:
        self._settings, self._board = settings, Board(settings)
        self._polled_at = 0.0

    async def run(self) -> None:
        listener = web.listen(self._settings.host, self._settings.port)
        await asyncio.start_unix_server(self._hear, self._settings.socket)
        web.serve(listener, self._board, self._report, lambda: True)
        while not self._board.is_empty or self._is_expected():
            await asyncio.sleep(0.1)

    def _is_expected(self) -> bool:
        """Whether a reporting process lives. It may not have connected yet."""
        try:
            lock_presence(self._settings.socket, alone=True).close()
        except BlockingIOError:
            return True
        return False

    def _report(self, by_operator: bool) -> Report:
        if by_operator:
            self._polled_at = time.monotonic()
        return self._board.report()

    async def _hear(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async for line in reader:
                self._board.take(reader, update := Update.model_validate_json(line))
                if update.last:
                    await self._hand_over(raised=update.raised)
                    break
        self._board.drop(reader)

    async def _hand_over(self, *, raised: bool) -> None:
        """Holds the exit until the operator has the last metrics, or else leaves them behind.

        A termination message is the second choice, since it hides the log of a failed worker.
        """
        if self._settings.worker[0] and not self._polled_at:
            return
        since = time.monotonic()
        while self._polled_at < since and time.monotonic() - since < _LINGER_SECONDS:
            await asyncio.sleep(0.02)
        if self._polled_at < since and not raised:
            message = self._board.report().termination_message(termination_bytes(os.environ))
            Path(self._settings.termination_file).write_text(message)


if __name__ == "__main__":
    asyncio.run(Watcher(ReporterSettings.model_validate_json(os.environ[VARIABLE])).run())
