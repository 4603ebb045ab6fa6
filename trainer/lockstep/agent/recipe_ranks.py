"""The ranks of a `train` worker: a process and a supervisor for each."""

import asyncio
import time

from lockstep.agent.agent import Settings
from lockstep.agent.process import RankProcess, preload_for, reap_orphans
from lockstep.agent.state_server import StateServer
from lockstep.agent.supervisor import RankSupervisor
from lockstep.agent.worker import Worker

_TICK_SECONDS = 0.25


class RecipeRanks:
    """Connects each `RankSupervisor` to its process and to the clock."""

    def __init__(self, settings: Settings) -> None:
        job, worker = settings.assignment, settings.worker[0]
        preload_for(job)
        server = StateServer(settings.agent_socket)
        self._processes = [RankProcess(job, worker, n, server) for n in range(job.processes)]
        self._supervisors: list[RankSupervisor] = []

    def supervise(self, worker: Worker) -> list[RankSupervisor]:
        self._supervisors = [
            RankSupervisor(worker, worker.job, (worker.id, index), process, time.monotonic)
            for index, process in enumerate(self._processes)
        ]
        return self._supervisors

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for process, supervisor in zip(self._processes, self._supervisors, strict=True):
                tasks.create_task(process.serve(supervisor))
            while True:
                for supervisor in self._supervisors:
                    supervisor.tick()
                reap_orphans()
                await asyncio.sleep(_TICK_SECONDS)
