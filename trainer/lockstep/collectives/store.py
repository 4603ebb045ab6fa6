"""The rendezvous store, relayed by the leader. Unlike torch's, a wait in it can be aborted."""

import base64
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from lockstep.collectives.signals import RoundSignals
from lockstep.errors import Interrupted
from lockstep.protocol.rank_messages import Put


class RelayedStore(dist.Store):
    """A `torch.distributed.Store` over the agents' connections."""

    def __init__(self, signals: RoundSignals, send: Callable[[Put], None]) -> None:
        super().__init__()
        self._signals, self._send = signals, send

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._signals.put(key, data)
        text = base64.b64encode(data).decode()
        self._send(Put(round=self._signals.round.number, key=key, value=text))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._signals.entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._signals.entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Ignores the timeout: the leader ends a round in which someone is missing."""
        self._signals.wait_until(lambda: self.check(keys) or self._signals.paused)
        if not self.check(keys):
            raise Interrupted
