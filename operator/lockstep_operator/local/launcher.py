"""Starts a worker: the local counterpart of building a pod."""

import os
import secrets
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lockstep_api import SECRET_VARIABLE
from lockstep_api.job import Assignment, Job
from lockstep_api.report import ReporterSettings
from lockstep_api.roster import Roster, WorkerId
from lockstep_operator.local import adapt
from lockstep_operator.local.process import WorkerProcess
from lockstep_operator.local.workdir import WorkDir
from lockstep_operator.policy.environment import rendezvous_variables
from lockstep_operator.policy.model import Worker

HOST = "127.0.0.1"


@dataclass
class LocalWorker:
    index: int
    incarnation: int
    process: WorkerProcess
    folder: Path
    agent_port: int
    http_port: int
    warm: bool = False
    roster_generation: int = 0

    def publish(self, roster: Roster) -> None:
        draft = self.folder / "roster.tmp"
        draft.write_text(roster.to_json())
        draft.replace(self.folder / "roster")
        self.roster_generation = roster.generation

    def view(self) -> Worker:
        return Worker(
            index=self.index,
            incarnation=self.incarnation,
            node="localhost",
            address=f"{HOST}:{self.agent_port}",
            http=(HOST, self.http_port),
            warm=self.warm,
            exit=self.process.exit,
            delete_by=self.process.delete_by,
            roster_generation=self.roster_generation,
        )


class Launcher:
    def __init__(
        self,
        job: Job,
        scratch: Path,
        workdir: WorkDir,
        run_folder: str,
        metrics: socket.socket | None,
    ) -> None:
        self._job, self._scratch, self._workdir = job, scratch, workdir
        self._run_folder, self._metrics = run_folder, metrics
        self._metrics_port = metrics.getsockname()[1] if metrics else 0
        if metrics and not job.spec.has_agent:
            metrics.close()  # a script's launcher would not hand it down
        self._secret = secrets.token_hex()
        self._master_ports: dict[int, int] = {}
        self._gpus = adapt.visible_gpus() if job.spec.gpus_per_worker else []
        # Agents see this pipe close however this process ends.
        self._lifeline, self._lifeline_end = os.pipe()
        if job.spec.has_agent:
            (scratch / "job.json").write_text(Assignment.of(job, durable=True).to_json())

    def close(self) -> None:
        os.close(self._lifeline)
        os.close(self._lifeline_end)

    def start(
        self,
        index: int,
        incarnation: int,
        relay: Callable[[list[str]], None],
        keep: Callable[[bytes], None],
    ) -> LocalWorker:
        folder = self._scratch / f"{index}-{incarnation}"
        folder.mkdir()
        variables = self._variables(index, incarnation)
        # Bound here and handed down, so that no other program can take a port in between.
        agent = socket.create_server((HOST, 0))
        wanted = None if index else self._metrics
        spec = self._job.spec
        http = wanted.dup() if wanted and spec.has_agent else socket.create_server((HOST, 0))
        with agent, http:
            inherit = [agent.fileno(), http.fileno(), self._lifeline]
            ports = agent.getsockname()[1], http.getsockname()[1]
            command = [adapt.expand(word, variables) for word in spec.command or ()]
            if spec.has_agent:
                command = self._agent_command(folder, command, *inherit)
                variables[SECRET_VARIABLE] = self._secret
            else:
                ports, inherit = (ports[0], self._metrics_port if wanted else ports[1]), []
                variables |= self._reporter((index, incarnation), folder, ports[1])
            env = adapt.machine_defaults(spec) | dict(os.environ) | variables
            env |= self._workdir.search_paths(env)
            process = WorkerProcess(
                command, cwd=self._workdir.path, env=env, inherit=inherit, relay=relay, keep=keep
            )
        return LocalWorker(index, incarnation, process, folder, *ports)

    def _reporter(self, worker: WorkerId, folder: Path, port: int) -> dict[str, str]:
        return ReporterSettings(
            name=self._job.name,
            namespace=self._job.namespace,
            uid=self._job.uid,
            worker=worker,
            socket=str(folder / "socket"),
            host=HOST,
            port=port,
            termination_file=str(folder / "report"),
        ).as_variables()

    def _agent_command(
        self, folder: Path, script: list[str], agent: int, http: int, lifeline: int
    ) -> list[str]:
        # As in a pod, a script's requirements are none of its agent's.
        is_apart = script and self._workdir.packages
        python = (sys.executable, "-E", "-u") if is_apart else (self._workdir.python,)
        return [
            *(*python, "-P", "-m", "lockstep.agent", "--quiet"),
            f"--job={self._scratch / 'job.json'}",
            f"--roster={folder / 'roster'}",
            f"--report={folder / 'report'}",
            f"--agent-socket={agent}",
            f"--http-socket={http}",
            f"--lifeline={lifeline}",
            f"--scratch={folder}",
            *(["--", *script] if script else ()),
        ]

    def _variables(self, index: int, incarnation: int) -> dict[str, str]:
        spec = self._job.spec
        if incarnation not in self._master_ports:
            with socket.create_server((HOST, 0)) as probe:
                self._master_ports[incarnation] = probe.getsockname()[1]
        master = HOST, self._master_ports[incarnation]
        variables = rendezvous_variables(
            spec, index=index, incarnation=incarnation, master=master, run_dir=self._run_folder
        )
        if count := spec.gpus_per_worker:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[index * count :][:count])
        return adapt.with_env(spec, variables)
