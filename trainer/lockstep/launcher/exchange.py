"""The values that workers publish for one round, which the leader relays."""

import base64
from collections.abc import Callable

from lockstep.launcher.news import News
from lockstep.protocol.messages import Put, Round


class Exchange:
    """One worker's end of it."""

    def __init__(self, round: Round, send: Callable[[Put], None], news: News) -> None:
        self.round, self._send, self._news = round, send, news
        self._values: dict[str, bytes] = {}

    def receive(self, put: Put) -> None:
        if put.round == self.round.number:
            self._values[put.key] = base64.b64decode(put.value)
            self._news.tell()

    def put(self, key: str, value: str) -> None:
        put = Put(round=self.round.number, key=key, value=base64.b64encode(value.encode()).decode())
        self.receive(put)
        self._send(put)

    async def get(self, key: str) -> str:
        await self._news.until(lambda: key in self._values)
        return self._values[key].decode()
