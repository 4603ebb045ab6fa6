"""Only an agent that knows the job's secret gets a word out of another."""

import asyncio
import contextlib

import pytest

from lockstep.agent.channel import Channel, connect
from lockstep.protocol.messages import Hello, encode


def call(caller):
    """What the caller returns, and whether a listener with the secret b"right" let it in."""

    async def both():
        admitted = asyncio.get_running_loop().create_future()

        async def listen(reader, writer):
            with contextlib.closing(channel := Channel(reader, writer)):
                try:
                    await channel.authenticate(b"right", 30, is_caller=False)
                except OSError:
                    admitted.set_result(False)
                else:
                    admitted.set_result(True)

        async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
            said = await caller(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            return said, await admitted

    return asyncio.run(both())


@pytest.mark.parametrize("secret", [b"right", b"wrong", b""])
def test_both_sides_must_know_the_secret(secret):
    async def caller(address):
        with (
            contextlib.closing(channel := await Channel.dial(address)),
            contextlib.suppress(OSError),
        ):
            await channel.authenticate(secret, 30, is_caller=True)
            return True
        return False

    assert call(caller) == (secret == b"right",) * 2


def test_knowing_the_jobs_uid_gets_no_answer():
    async def caller(address):
        reader, writer = await connect(address)
        writer.write(encode(Hello(job_uid="uid", generation=99, leader=(0, 0), to=(1, 0))))
        with contextlib.closing(writer):
            return await reader.read()

    assert call(caller) == (b"", False)


def test_a_recorded_handshake_is_of_no_use():
    recorded = []

    async def first(address):
        reader, writer = await connect(address)
        write = writer.write
        writer.write = lambda data: recorded.append(data) or write(data)
        await Channel(reader, writer).authenticate(b"right", 30, is_caller=True)

    async def replay(address):
        reader, writer = await connect(address)
        writer.writelines(recorded)
        await reader.read()

    assert (call(first)[1], call(replay)[1]) == (True, False)
