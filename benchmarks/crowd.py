"""The real leader and policy with 8, 64 and 512 simulated workers, which do not train."""

import asyncio
import contextlib
import multiprocessing
import resource
import time
import timeit
from statistics import median

from lockstep.agent.channel import Channel, next_heartbeat
from lockstep.agent.leader.connections import Connections
from lockstep.agent.leader.leader import Leader
from lockstep.protocol.messages import (
    MemberState,
    MemberStatus,
    Order,
    Summary,
    WorkerStatus,
    decode,
)
from lockstep.protocol.rank_messages import Put
from lockstep.protocol.snapshots import StateVersion
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.report import Report
from lockstep_operator import polling
from tests.policy.world import TRAIN, running

SECRET = b"secret"
SIZES, FAULTS, IDLE_SECONDS = (8, 64, 512), 3, 3
ADDRESS = "x" * 240  # as long as what gloo puts in the store


class Worker:
    """Joins, puts its address, and counts the others'. All share one core, so it parses little."""

    def __init__(self, index):
        self.index, self.member = index, MemberStatus(state="ready")
        self.addresses, self.changed = 0, asyncio.Event()

    def leave_round(self):
        self.member = MemberStatus(
            state="ready",
            round=self.member.round,
            join_number=self.member.join_number + 1,
            is_uniform=True,
            version=StateVersion(1, False, self.member.round),
        )
        self.addresses = 0
        self.changed.set()

    async def beat(self, channel):
        while True:
            news = await next_heartbeat(self.changed)
            channel.send(
                WorkerStatus(
                    member=self.member, ledger=Ledger(round=self.member.round), routine=not news
                )
            )

    async def serve(self, reader, writer):
        channel, rest = Channel(reader, writer), b""
        await channel.authenticate(SECRET, 60, is_caller=False)
        beating = asyncio.create_task(self.beat(channel))
        with contextlib.suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(1 << 20):
                whole, _, rest = (rest + data).rpartition(b"\n")
                for line in whole.split(b"\n"):
                    if line.endswith(b'"kind":"put"}'):
                        self.addresses += 1
                    elif line.startswith(b'{"kind":"order"'):
                        self.obey(decode(line), channel)
        beating.cancel()

    def obey(self, order: Order, channel):
        if self.member.state == MemberState.IN_ROUND and self.member.round != order.running:
            self.leave_round()
        if (
            self.member.state == "ready"
            and ((self.index, 0), self.member.join_number) in order.members
        ):
            self.member.state, self.member.round = MemberState.IN_ROUND, order.running
            self.member.round_generation = order.generation
            channel.send(Put(round=order.running, key=str(self.index), value=ADDRESS))
            self.changed.set()


async def simulate(size, pipe):
    workers = [Worker(index) for index in range(size)]
    servers = [await asyncio.start_server(w.serve, "127.0.0.1", 0) for w in workers]
    pipe.send([server.sockets[0].getsockname()[1] for server in servers])
    while True:
        began = time.monotonic()
        while any(worker.addresses < size for worker in workers):
            await asyncio.sleep(0.001)
        pipe.send(time.monotonic() - began)
        await asyncio.to_thread(pipe.recv)
        workers[-1].leave_round()


def run_crowd(size, pipe):
    asyncio.run(simulate(size, pipe))


async def lead(world, pipe):
    roster, ports = world.rosters[-1].roster.model_copy(deep=True), pipe.recv()
    for member, port in zip(roster.members, ports, strict=True):
        member.address = f"127.0.0.1:{port}"
    async with asyncio.TaskGroup() as tasks:
        summary = Summary(report=Report(job_uid="uid"))
        job = Assignment.of(world.job, durable=True)
        (leader := Leader(job, (0, 0), summary, time.monotonic, bool)).take(roster)
        (connections := Connections(leader, tasks, SECRET)).dial(roster)
        await asyncio.to_thread(pipe.recv)
        began = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        idle, times, began = (time.process_time() - began) / IDLE_SECONDS, [], time.process_time()
        for _ in range(FAULTS):
            pipe.send("fault")
            times.append(await asyncio.to_thread(pipe.recv))
        connections.close()
    return idle, median(times), (time.process_time() - began) / FAULTS


def operator_costs(world):
    """For the loss and replacement of one worker, and for one poll."""
    seconds = median(timeit.repeat(world.decide, number=1, repeat=5))
    before, requests = len(world.rosters), []
    world.end(world.live()[-1], 137)
    world.settle()
    world.run()
    world.settle()

    async def get(address, path):
        requests.append(address)
        return Report(job_uid="uid").to_json().encode()

    for id in world.live():
        world.change(id, http=("worker", id[0]))
    real, polling.get = polling.get, get
    asyncio.run(polling.poll(world.job, world.workers.values()))
    polling.get = real
    kilobytes = len(world.rosters[-1].roster.to_json()) / 1000
    return (
        f"{len(world.rosters) - before} roster writes of {kilobytes:.1f} kB,"
        f" {len(requests)} request a poll, {1000 * seconds:.1f} ms a decision,"
        f" status {len(world.status.to_json()) / 1000:.1f} kB"
    )


def main(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    context = multiprocessing.get_context("spawn")
    for size in SIZES:
        world, (ours, theirs) = running(workers=size, **TRAIN), context.Pipe()
        crowd = context.Process(target=run_crowd, args=(size, theirs))
        crowd.start()
        try:
            idle, rendezvous, work = asyncio.run(lead(world, ours))
        finally:
            crowd.kill()
        print(
            f"  {size} workers: a new round in {rendezvous:.3f} s, with {work:.3f} s of"
            f" the leader's CPU; at rest {idle:.1%} of a core;"
            f" {operator_costs(world)}",
            flush=True,
        )
