"""Gives a script the files that it would find again on one machine."""

import asyncio

from lockstep.agent.worker import Results
from lockstep.launcher.exchange import Exchange


async def prepare(results: Results, exchange: Exchange, rank: int, *, has_files: bool) -> None:
    """If no worker holds a state, the script may load a checkpoint of its own.

    Every rank must then find the same one, so all send their files before any fetches. Otherwise a
    worker that keeps its rank has all that it had, and loses no time here.
    """
    if exchange.round.resume:
        await asyncio.wrap_future(results.share())
        exchange.put(f"files-{rank}", "some" * results.has_files)
        shared = [await exchange.get(f"files-{other}") for other in range(exchange.round.size)]
        results.needs_pull |= has_files or any(shared)
    if results.needs_pull:
        await asyncio.wrap_future(results.pull())
