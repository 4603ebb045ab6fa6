"""Reads the roster, which the kubelet or the local driver replaces atomically."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from lockstep_api.roster import ROSTER_VERSION, Roster

_POLL_SECONDS = 0.02
_STEADY_POLL_SECONDS = 0.2


async def watch_roster(path: Path, is_steady: Callable[[], bool]) -> AsyncIterator[Roster]:
    last = b""
    while True:
        text = last
        with contextlib.suppress(FileNotFoundError):
            text = path.read_bytes()
        if text and text != last:
            last, roster = text, Roster.model_validate_json(text)
            if roster.version > ROSTER_VERSION:
                raise SystemExit("the operator is too new for this image: update Lockstep in it")
            yield roster
        await asyncio.sleep(_STEADY_POLL_SECONDS if is_steady() else _POLL_SECONDS)
