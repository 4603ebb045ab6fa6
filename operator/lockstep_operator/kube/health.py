"""Serves the probes and the metrics."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lockstep_operator.kube.settings import Settings

Check = Callable[[], str | None]
"""Says what is wrong, if anything is."""


def _probe(check: Check) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        trouble = check()
        return web.Response(status=503 if trouble else 200, text=trouble or "ok")

    return handle


async def _metrics(request: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def serve(settings: Settings, *, alive: Check, ready: Check) -> web.AppRunner:
    application = web.Application()
    application.router.add_get("/healthz", _probe(alive))
    application.router.add_get("/readyz", _probe(ready))
    application.router.add_get("/metrics", _metrics)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, settings.host, settings.port).start()
    return runner
