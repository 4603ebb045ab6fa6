"""`lockstep run`: a manifest or a script on this machine."""

import argparse
import asyncio
import contextlib
import importlib.util
import itertools
import json
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from lockstep_api import API_VERSION, KIND
from lockstep_api.job import Job
from lockstep_api.ledger import BAD_INPUT
from lockstep_api.status import Status
from lockstep_api.stores import A_URL, scheme_of
from lockstep_api.text import printable
from lockstep_cli import debug, errors, workspace
from lockstep_cli.display import Display
from lockstep_cli.errors import UsageError
from lockstep_cli.scripts import load_job
from lockstep_operator.local.adapt import adapt
from lockstep_operator.local.driver import LocalDriver
from lockstep_operator.local.launcher import HOST

_ECHO_SECONDS = 1


def require_trainer() -> None:
    for module in ("torch", "numpy", "fsspec", "tensorboard", "PIL"):
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{module} is not installed: install Lockstep with its [trainer] extra"
            )


def run(options: argparse.Namespace) -> int:
    (job, *_), project = load_job(options, brings_project=False)
    if options.debug and (options.json or options.metrics_port is not None):
        raise UsageError("--debug runs no agent, which --json and --metrics-port need: remove them")
    job.spec, notices = adapt(debug.as_one_process(job.spec) if options.debug else job.spec)
    if job.spec.train:
        require_trainer()
    elif job.spec.has_agent:
        importlib.import_module("fsspec")  # which its agent needs, so `main` says if it is missing
    metrics = _metrics_socket(options.metrics_port)
    display = Display(sys.stderr if options.json else sys.stdout, workers=job.spec.workers)
    for notice in notices:
        display.say(notice)
    with tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True) as scratch:
        workdir = workspace.prepare(job, project, Path(scratch), display.say)
        folder = _run_folder(options.output, job.name)
        try:
            if options.debug:
                return debug.run_in_foreground(job, workdir, folder, Path(scratch))
            with display:
                status = asyncio.run(drive(LocalDriver(job, workdir, folder, display, metrics)))
        finally:
            for notice in workdir.keep_output(folder):
                display.say(notice)
            if options.output is None:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)  # only if nothing was written
    if options.json:
        print(json.dumps(_final_object(job), indent=2))
    return _conclude(status, folder, display)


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


def _run_folder(output: str | None, name: str) -> str:
    if output and "://" in output:
        if not scheme_of(output):
            raise UsageError(f"--output {output}: name a folder or {A_URL}")
        return output
    try:
        path = Path(os.path.expanduser(output)) if output else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"cannot make the folder {error.filename}: {error.strerror}"
        raise UsageError(f"{problem}; choose another with --output") from None
    return str(path.absolute())


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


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
        return errors.SUCCEEDED
    if status.state == "Suspended":
        saved = status.bookkeeping.saved_step
        start = "" if saved is None else f" from step {saved}"
        resume = f"; to resume{start}, run again with --output {folder}" if status.progress else ""
        display.say(f"Interrupted{resume}")
        return errors.INTERRUPTED
    if status.reason == BAD_INPUT:
        raise UsageError(status.message)
    print(printable(f"Failed ({status.reason}): {status.message}"), file=sys.stderr)
    return errors.FAILED
