"""Stands between an operator and the API server, and misbehaves on request."""

import asyncio
import json
import random
import ssl
import threading
import time

import aiohttp
from aiohttp import web

from tests.harness.waiting import free_port


class FaultyProxy:
    def __init__(self, server):
        self._upstream, self._tls = (
            server.url,
            ssl.create_default_context(cafile=server.certificate),
        )
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.writes = []
        """The time, method and path of each write that was passed on, but for the Lease's."""
        self.watches = 0
        self.cut = self.muted = False
        self._error_rate = self._errors_until = 0
        self.refused_tokens = set()
        self.never_answer = self.never_relay = None
        self._open_watches, self._random = set(), random.Random(0)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._start())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        connector = aiohttp.TCPConnector(ssl=self._tls, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    def close(self):
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def fail_requests(self, rate, seconds):
        """Not for ever, or a run of bad luck and the client's back-off could outlast any wait."""
        self._error_rate, self._errors_until = rate, time.monotonic() + seconds

    def expire_watches(self):
        """Ends each with 410 Gone, after which the client has to list again."""
        gone = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}

        async def expire():
            self.muted = False
            for response in list(self._open_watches):
                await response.write(json.dumps(gone).encode() + b"\n")

        self._call(expire())

    async def _handle(self, request):
        body, is_lease = await request.read(), "/leases" in request.path
        if self.cut or (self.never_answer and self.never_answer.encode() in body):
            await asyncio.Event().wait()
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in self.refused_tokens:
            return web.json_response(
                {"kind": "Status", "code": 401, "message": "expired"}, status=401
            )
        rate = self._error_rate if time.monotonic() < self._errors_until else 0
        fault = self._random.random() < rate and self._random.choice([429, 500, 503, 504])
        # A 504 is sent after the request has taken effect.
        if fault and fault != 504:
            return web.json_response(
                {"kind": "Status", "code": fault, "message": "no"}, status=fault
            )
        if request.method != "GET" and not is_lease:
            self.writes.append((time.monotonic(), request.method, request.path))
        headers = {
            k: v
            for k, v in request.headers.items()
            if k in ("Authorization", "Accept", "Content-Type")
        }
        url = self._upstream + request.path_qs
        async with self._session.request(
            request.method, url, data=body or None, headers=headers
        ) as answer:
            if fault:
                return web.json_response(
                    {"kind": "Status", "code": 504, "message": "late"}, status=504
                )
            if "watch" in request.query and answer.status == 200:
                return await self._relay_watch(request, answer)
            return web.Response(
                status=answer.status, body=await answer.read(), content_type="application/json"
            )

    async def _relay_watch(self, request, answer):
        response, dead = web.StreamResponse(headers={"Content-Type": "application/json"}), False
        await response.prepare(request)
        self.watches += 1
        self._open_watches.add(response)
        try:
            async for line in answer.content:
                dead = dead or self.muted or self.cut
                if not (dead or (self.never_relay and self.never_relay.encode() in line)):
                    await response.write(line)
            if dead:
                await asyncio.Event().wait()
        finally:
            self._open_watches.discard(response)
        return response
