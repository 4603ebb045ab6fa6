"""Jobs that need a look. A job is never worked on twice at once, and one that fails backs off."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from lockstep_operator.kube import metrics
from lockstep_operator.kube.cache import Key
from lockstep_operator.kube.client import ApiError

log = logging.getLogger(__name__)

_WORKERS = 32
_MAX_RETRY_SECONDS = 20


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._held: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}
        self._active = 0

    @property
    def load(self) -> int:
        return self._active + self._ready.qsize()

    def add(self, key: Key) -> None:
        if key not in self._wanted and key not in self._held:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    def add_after(self, key: Key, seconds: float) -> None:
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer is None or timer.when() > loop.time() + seconds:
            self._cancel_timer(key)
            self._timers[key] = loop.call_later(seconds, self.add, key)

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()

    async def run(self, reconcile: Callable[[Key], Awaitable[None]]) -> None:
        metrics.QUEUE_DEPTH.set_function(self._ready.qsize)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_WORKERS):
                tasks.create_task(self._work(reconcile))

    async def _work(self, reconcile: Callable[[Key], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._held.add(key)
            self._cancel_timer(key)
            self._active += 1
            try:
                with metrics.RECONCILE_SECONDS.time():
                    await reconcile(key)
            except Exception as error:
                self._back_off(key, error)
            else:
                self._failures.pop(key, None)
                self._release(key)
            self._active -= 1

    def _back_off(self, key: Key, error: Exception) -> None:
        metrics.RECONCILE_ERRORS.inc()
        log.warning("%s/%s: %s", *key, error, exc_info=not isinstance(error, ApiError))
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        delay = min(0.1 * 2 ** min(failures, 10), _MAX_RETRY_SECONDS) * random.uniform(0.5, 1)
        if isinstance(error, ApiError):
            delay = max(delay, min(error.retry_after, _MAX_RETRY_SECONDS))
        self._wanted.add(key)
        asyncio.get_running_loop().call_later(delay, self._release, key)

    def _release(self, key: Key) -> None:
        self._held.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
