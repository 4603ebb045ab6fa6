"""The agent's command line, and its life from there to its exit code."""

import argparse
import asyncio
import logging
import os
import socket
import sys
from pathlib import Path

from lockstep import web
from lockstep.agent import host_memory, rank_defaults
from lockstep.agent.agent import Agent, Settings
from lockstep.agent.hash_seed import fix_hash_seed
from lockstep.results.log_keeper import keeping_output
from lockstep.results.sync import ResultsSync
from lockstep_api import AGENT_PORT, METRICS_PORT, SECRET_VARIABLE, caches
from lockstep_api.job import Assignment
from lockstep_api.report import Report, termination_bytes

_GPU_DRIVERS = "nvidiactl", "kfd"  # the device files of CUDA and ROCm


def _listener(inherited: int | None, port: int) -> socket.socket:
    if inherited is not None:
        os.set_inheritable(inherited, False)
        return socket.socket(fileno=inherited)
    return web.listen("", port)


def read_assignment(file: Path, devices: Path = Path("/dev")) -> Assignment:
    assignment = Assignment.model_validate_json(file.read_bytes())
    if assignment.has_device_claims:
        assignment.gpus_by_resources |= any((devices / name).exists() for name in _GPU_DRIVERS)
    return assignment


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and a script's command, which follows `--`."""
    parser = argparse.ArgumentParser("lockstep.agent")
    parser.add_argument("--job", type=Path, required=True)
    parser.add_argument("--roster", type=Path, required=True)
    parser.add_argument("--report", type=Path, required=True)
    parser.add_argument("--agent-socket", type=int)
    parser.add_argument("--http-socket", type=int)
    parser.add_argument("--lifeline", type=int, help="a pipe whose closing stops the agent")
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--scratch", type=Path, default="/dev/shm", help="for the ranks' socket")
    end = words.index("--") if "--" in words else len(words)
    # A newer operator may pass options that this version does not know.
    return parser.parse_known_args(words[:end])[0], words[end + 1 :]


def main() -> int:
    options, command = _parse(sys.argv[1:])
    level = logging.CRITICAL if options.quiet else logging.INFO
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=sys.stdout)
    logging.getLogger("lockstep").setLevel(level)
    fix_hash_seed()
    host_memory.share_freed_buffers()
    assignment = read_assignment(options.job)
    os.environ.update(rank_defaults.of(assignment, os.environ) | caches.variables(os.environ))
    # Taken out, since trackers and crash reporters upload a script's environment.
    secret = os.environ.pop(SECRET_VARIABLE, "").encode()
    settings = Settings(
        assignment=assignment,
        worker=(int(os.environ["NODE_RANK"]), int(os.environ["LOCKSTEP_ATTEMPT"])),
        roster_file=options.roster,
        agent_socket=_listener(options.agent_socket, AGENT_PORT),
        http_socket=_listener(options.http_socket, METRICS_PORT),
        lifeline=options.lifeline,
        node=os.environ.get("LOCKSTEP_NODE", ""),
        secret=secret,
        results=ResultsSync.from_environment(secret, is_script=assignment.is_script),
        command=command,
        scratch=options.scratch,
    )

    async def serve() -> Report:
        return await Agent(settings).run()

    with keeping_output(secret):
        report = asyncio.run(serve())
        options.report.write_text(report.termination_message(termination_bytes(os.environ)))
    return {"Succeeded": 0, "Left": 143}.get(report.phase, 1)
