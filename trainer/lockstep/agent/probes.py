"""Checks which other agents this one can reach, when the leader suspects the network."""

import asyncio
import contextlib

from lockstep.agent.channel import connect
from lockstep.agent.timing import HEARTBEAT_SECONDS
from lockstep.agent.worker import Worker
from lockstep_api.roster import Member

_TRIES = 2
_AT_ONCE = 256


async def keep_probing(worker: Worker) -> None:
    room = asyncio.Semaphore(_AT_ONCE)

    async def is_reachable(peer: Member) -> bool:
        for _ in range(_TRIES):
            with contextlib.suppress(OSError):
                async with room, asyncio.timeout(worker.heartbeat_timeout / _TRIES):
                    _, connection = await connect(peer.address)
                connection.close()
                return True
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return False

    while True:
        peers = [peer for peer in worker.peers_to_probe if peer.id != worker.id]
        answers = await asyncio.gather(*map(is_reachable, peers))
        worker.unreachable_peers = [
            peer.id for peer, answer in zip(peers, answers, strict=True) if not answer
        ]
        await asyncio.sleep(worker.heartbeat_timeout if peers else 1)
