"""`lockstep suspend`, `resume`, `delete`, `wait` and `exec`."""

import argparse
import sys

from lockstep_api.text import printable
from lockstep_cli import exit_codes
from lockstep_cli.options import jobs_of
from lockstep_client.errors import LockstepError, UsageError


def suspend(options: argparse.Namespace) -> int:
    status = (job := jobs_of(options).job(options.job)).suspend(force=options.force)
    step = max(status.progress.step if status.progress else 0, status.bookkeeping.saved_step or 0)
    where = f" at step {step}" if step else ""
    trouble = (status.message or "").removeprefix("spec.suspend is true")
    print(printable(f"{job.name} is {status.state}{where}{'' if status.finished else trouble}"))
    return exit_codes.SUCCEEDED


def resume(options: argparse.Namespace) -> int:
    (job := jobs_of(options).job(options.job)).resume()
    print(f"{job.name} goes on")
    return exit_codes.SUCCEEDED


def delete(options: argparse.Namespace) -> int:
    jobs = list(map(jobs_of(options).job, options.jobs))
    for job in jobs:
        print(printable(job.what_deletion_takes()), flush=True)
    if not options.yes:
        print(f"Delete {'them' if jobs[1:] else 'it'}? [y/N] ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline()):
            raise UsageError("there is no answer, and nothing is deleted: add --yes")
        if answer.strip().lower() not in ("y", "yes"):
            raise LockstepError("nothing is deleted")
    for job in jobs:
        job.delete()
        print(f"{job.name} deleted")
    return exit_codes.SUCCEEDED


def wait(options: argparse.Namespace) -> int:
    status = jobs_of(options).job(options.job).wait(options.timeout)
    print(printable(status.line()))
    return exit_codes.SUCCEEDED if status.state == "Succeeded" else exit_codes.FAILED


def exec(options: argparse.Namespace) -> int:
    return jobs_of(options).job(options.job).execute(options.arguments, worker=options.worker)
