"""Gives a script the working directory that it would find again on one machine."""

import asyncio

from lockstep.agent.worker import Results
from lockstep.launcher.exchange import Exchange
from lockstep.results.sync import PULL_SECONDS


async def prepare(results: Results, exchange: Exchange, rank: int, *, has_files: bool) -> None:
    """For a round in which no worker holds a state, so that the script may load its own.

    Every rank must then find the same checkpoint, so all send their files before any fetches.
    """
    await asyncio.wrap_future(results.look())
    if results.has_files:
        await asyncio.wrap_future(results.push(PULL_SECONDS))
    exchange.put(f"files-{rank}", "some" * results.has_files)
    sent = [await exchange.get(f"files-{other}") for other in range(exchange.round.size)]
    if has_files or any(sent):
        await asyncio.wrap_future(results.pull())
