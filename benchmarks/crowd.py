"""The real leader and policy with up to 1,024 simulated workers of 8 sharded ranks.

The workers do not train. They share one core, so they encode what they will say beforehand.
"""

import asyncio
import contextlib
import json
import multiprocessing
import resource
import time
import timeit
from statistics import median

from benchmarks.launch import spread
from lockstep.agent.channel import Channel, next_heartbeat
from lockstep.agent.leader.connections import Connections
from lockstep.agent.leader.leader import Leader
from lockstep.protocol.messages import MemberStatus, Summary, WorkerStatus, encode
from lockstep.protocol.snapshots import Endpoint, Snapshot, StateVersion
from lockstep.recovery import holders
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.report import Report
from lockstep_operator import polling
from tests.policy.world import TRAIN, running

SECRET = b"secret"
SIZES, RANKS, FAULTS, IDLE_SECONDS = (8, 1024), 8, 3, 3


class Worker:
    """Holds two steps of its own shards and its neighbour's. Worker 1 loses all in each fault."""

    def __init__(self, index, size):
        self.index, self.size, self.round = index, size, 0
        self.endpoint = Endpoint(f"10.0.{index >> 8}.{index % 256}", 40000, f"{index:064}")
        self.own = list(range(index * RANKS, (index + 1) * RANKS))
        self.shards = [*self.own, *((one - RANKS) % (size * RANKS) for one in self.own), None]
        self.lines, self.changed = self.encoded(state="ready"), asyncio.Event()
        self.state, self.largest_order, self.longest_silence = "ready", 0, 0

    def encoded(self, round=0, **member):
        """With news, and as a routine heartbeat."""
        generation = self.generation if round else 0
        member = MemberStatus(
            endpoint=self.endpoint, round=round, round_generation=generation, **member
        )
        status = {"member": member, "node": str(self.index), "ledger": Ledger(round=round)}
        return [encode(WorkerStatus(routine=routine, **status)) for routine in (False, True)]

    def prepare_for_fault(self):
        round, shards = self.round, self.size * RANKS
        held = [
            Snapshot(f"{round}.1-{n}-True-{step}", version, 2**32, n, shards, n in self.own, at)
            for step, at in enumerate([self.endpoint] * 2)
            for version in [StateVersion(step + 1, 0, round, self.generation)]
            for n in self.shards
        ]
        snapshots = [] if self.index == 1 else held
        self.when_over = self.encoded(round, state="ready", join_number=round, snapshots=snapshots)
        self.when_running = self.running(round + 1)

    def running(self, round, **member):
        copies = {"copied_shards": self.shards, "shards": self.size * RANKS, "is_restored": True}
        return self.encoded(round, state="inRound", join_number=round - 1, **member or copies)

    def say(self, state, lines):
        self.state, self.lines = state, lines
        self.changed.set()

    async def beat(self, channel):
        while True:
            has_news = await next_heartbeat(self.changed)
            channel.send(self.lines[not has_news])

    async def serve(self, reader, writer):
        channel = Channel(reader, writer)
        await channel.authenticate(SECRET, 60, is_caller=False)
        beating, heard_at = asyncio.create_task(self.beat(channel)), time.monotonic()
        with contextlib.suppress(OSError, asyncio.CancelledError):
            while line := await reader.readline():
                self.longest_silence = max(self.longest_silence, time.monotonic() - heard_at)
                heard_at = time.monotonic()
                if line.startswith(b'{"kind":"order"'):
                    self.largest_order = max(self.largest_order, len(line))
                    self.obey(json.loads(line))
        beating.cancel()

    def obey(self, order):
        if self.state == "running" and order["running"] != self.round:
            self.say("ready", self.when_over)
        elif self.state == "asking" and order["parts"]:
            self.say("running", self.when_running)
        elif self.state == "ready" and order["running"] > self.round:
            self.round, self.generation = order["running"], order["generation"]
            assert self.round == 1 or order["round"]["state"], "the state was not found"
            if self.round == 1:
                self.say("running", self.running(1))
            elif self.index == 1:
                self.say("asking", self.running(self.round, wanted_shards=self.own))
            else:
                self.say("running", self.when_running)


async def simulate(size, pipe):
    async def wait_for_round(number):
        while any((one.round, one.state) != (number, "running") for one in workers):
            await asyncio.sleep(0.005)

    workers = [Worker(index, size) for index in range(size)]
    servers = [await asyncio.start_server(w.serve, "127.0.0.1", 0) for w in workers]
    pipe.send([server.sockets[0].getsockname()[1] for server in servers])
    await wait_for_round(1)
    for round in range(2, FAULTS + 2):
        for worker in workers:
            worker.prepare_for_fault()
            await asyncio.sleep(0)
        pipe.send("prepared")
        await asyncio.to_thread(pipe.recv)
        for worker in workers:
            worker.longest_silence = 0
        began = time.monotonic()
        workers[1].say("ready", workers[1].when_over)
        await wait_for_round(round)
        seconds = time.monotonic() - began
        await asyncio.sleep(1)
        silence = max(one.longest_silence for one in workers)
        pipe.send((seconds, silence, max(one.largest_order for one in workers)))


def run_crowd(size, pipe):
    asyncio.run(simulate(size, pipe))


async def lead(world, pipe):
    roster, ports = world.rosters[-1].roster.model_copy(deep=True), pipe.recv()
    for member, port in zip(roster.members, ports, strict=True):
        member.address = f"127.0.0.1:{port}"
    async with asyncio.TaskGroup() as tasks:
        summary = Summary(report=Report(job_uid="uid"))
        job = Assignment.of(world.job, durable=True)
        job.processes = RANKS
        (leader := Leader(job, (0, 0), summary, time.monotonic, bool)).take(roster)
        (connections := Connections(leader, tasks, SECRET)).dial(roster)
        idle, faults = [], []
        for _ in range(FAULTS):
            await asyncio.to_thread(pipe.recv)
            began = time.process_time()
            await asyncio.sleep(IDLE_SECONDS)
            idle.append((time.process_time() - began) / IDLE_SECONDS)
            pipe.send("fault")
            faults.append(await asyncio.to_thread(pipe.recv))
        connections.close()
    return median(idle), *zip(*faults, strict=True)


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
            idle, seconds, silences, orders = asyncio.run(lead(world, ours))
        finally:
            crowd.kill()
        ranks = [holders.Location(n // RANKS, n // RANKS, n) for n in range(size * RANKS)]
        choosing = timeit.timeit(lambda: holders.choose(ranks), number=1)  # noqa: B023
        print(
            f"  {size} workers: from a fault until each has its order and its shards' places"
            f" {spread(seconds, '.3f')} s; the leader's longest silence {max(silences):.2f} s;"
            f" the largest order {max(orders) / 1000:.1f} kB; at rest {idle:.1%} of a core;"
            f" choosing holders {choosing:.3f} s; {operator_costs(world)}",
            flush=True,
        )
