"""`lockstep run`: a manifest or a script on this machine."""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time

from lockstep_api import API_VERSION, KIND
from lockstep_api.job import Job
from lockstep_api.ledger import BAD_INPUT
from lockstep_api.status import Status
from lockstep_api.text import printable
from lockstep_cli import debug, exit_codes
from lockstep_cli.display import Display
from lockstep_cli.options import request_of
from lockstep_client.errors import UsageError
from lockstep_client.local_run import LocalRun
from lockstep_operator.local.driver import LocalDriver
from lockstep_operator.local.launcher import HOST

_ECHO_SECONDS = 1


def run(options: argparse.Namespace) -> int:
    (job, *_), project = request_of(options).load(brings_project=False)
    if options.debug and (options.json or options.metrics_port is not None):
        raise UsageError("--debug runs no agent, which --json and --metrics-port need: remove them")
    if options.debug:
        job.spec = debug.as_one_process(job.spec)
    metrics = _metrics_socket(options.metrics_port)
    display = Display(sys.stderr if options.json else sys.stdout, workers=job.spec.workers)
    with contextlib.closing(LocalRun(job, project, options.output, display.say)) as local:
        if options.debug:
            return debug.run_in_foreground(job, local.workdir, local.folder, local.scratch)
        with display, local.driver(display, metrics) as driver:
            status = asyncio.run(drive(driver))
    if options.json:
        print(json.dumps(_final_object(job), indent=2))
    return _conclude(status, local.folder, display)


async def drive(driver: LocalDriver) -> Status:
    first_seen: dict[int, float] = {}

    def interrupt(number: int) -> None:
        """`timeout` and `make` pass on a signal that their whole process group gets anyway."""
        now = time.monotonic()
        is_echo = number in first_seen and now - first_seen[number] < _ECHO_SECONDS
        if not (is_echo or (first_seen and number == signal.SIGHUP)):
            driver.interrupt()
        first_seen.setdefault(number, now)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    return await driver.run()


def _metrics_socket(port: int | None) -> socket.socket | None:
    try:
        return None if port is None else socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "not a port"
        raise UsageError(f"--metrics-port {port}: {cause}; choose another") from None


def _final_object(job: Job) -> dict[str, object]:
    status = job.status.to_wire()
    del status["bookkeeping"]
    metadata = {"name": job.name, "namespace": job.namespace, "uid": job.uid}
    identity = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
    return {**identity, "spec": job.spec.to_wire(), "status": status}


def _conclude(status: Status, folder: str, display: Display) -> int:
    if status.state == "Succeeded":
        display.succeeded(status)
        if "://" in folder or os.path.exists(folder):
            display.say(f"Results are in {folder}")
        return exit_codes.SUCCEEDED
    if status.state == "Suspended":
        saved = status.bookkeeping.saved_step
        start = "" if saved is None else f" from step {saved}"
        resume = f"; to resume{start}, run again with --output {folder}" if status.progress else ""
        display.say(f"Interrupted{resume}")
        return exit_codes.INTERRUPTED
    if status.reason == BAD_INPUT:
        raise UsageError(status.message or BAD_INPUT)
    print(printable(f"Failed ({status.reason}): {status.message}"), file=sys.stderr)
    return exit_codes.FAILED
