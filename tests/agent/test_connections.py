"""The leader's connections to the other agents."""

import asyncio
from unittest.mock import Mock

from lockstep.agent.channel import Channel
from lockstep.agent.leader.connections import Connections
from lockstep.agent.leader.leader import News


def test_a_leader_that_exits_just_as_a_dial_fails_dials_no_more(monkeypatch):
    dials = []

    async def lead():
        async def dial(address):
            dials.append(address)
            assert len(dials) == 1
            connections.close()
            raise ConnectionRefusedError

        monkeypatch.setattr(Channel, "dial", dial)
        async with asyncio.TaskGroup() as tasks:
            connections = Connections(Mock(decide=lambda: News({}, None)), tasks, b"secret")
            connections.dial(Mock(members=[Mock(address="gone")]))

    asyncio.run(lead())
    assert dials == ["gone"]
