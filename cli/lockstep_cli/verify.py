"""`lockstep verify`: trains a script briefly with and without kills, and compares the results."""

import argparse
import asyncio
import copy
import dataclasses
import io
import json
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lockstep.protocol.trial import VARIABLE, Trial
from lockstep_api.job import Job
from lockstep_api.ledger import INEXACT_RECOVERY
from lockstep_api.spec import EnvVar, Spec
from lockstep_api.status import Status
from lockstep_api.text import listed, plural, tail
from lockstep_cli import exit_codes, run, sandbox
from lockstep_cli.comparison import Account, differences
from lockstep_cli.display import Display
from lockstep_cli.options import request_of
from lockstep_client import workspace
from lockstep_client.client import say_on_stderr
from lockstep_client.errors import LockstepError, UsageError
from lockstep_client.files import Project
from lockstep_operator.local.adapt import adapt
from lockstep_operator.local.driver import LocalDriver

# Of more ranks, the first and the last few are killed.
_MAX_KILLS = 8
_LOG_CHARACTERS = 4000


class Outcome(NamedTuple):
    """Of one run."""

    status: Status
    account: Account
    log: str = ""


def variables_of(trial: Trial) -> dict[str, str]:
    """No tracker hears of these runs."""
    return {
        VARIABLE: json.dumps(dataclasses.asdict(trial)),
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": "mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }


def check_verifiable(spec: Spec, steps: int) -> None:
    if steps < 2:
        raise UsageError(f"--steps {steps}: give at least 2, so that one can come before a kill")
    if spec.train or spec.restart_strategy != "InPlace":
        raise UsageError(
            "verify is for a script: name one, or a job with command and restartStrategy: InPlace"
        )
    if spec.workers * spec.processes < 2:
        raise UsageError("verify needs a rank that survives the kill: add --workers 2")


def plan_kills(ranks: int, steps: int) -> list[list[int]]:
    """Each in another step, after the first."""
    half = _MAX_KILLS // 2
    victims = sorted({*range(ranks)[:half], *range(ranks)[-half:]})[: steps - 1]
    spacing = (steps - 1) / len(victims)
    return [[rank, 2 + int((turn + 0.6) * spacing)] for turn, rank in enumerate(victims)]


def _succeeded(outcome: Outcome, which: str) -> Account:
    status = outcome.status
    if status.state == "Suspended":
        raise KeyboardInterrupt
    if status.state != "Succeeded":
        if status.reason != INEXACT_RECOVERY and outcome.log:
            say_on_stderr(tail(outcome.log, _LOG_CHARACTERS))
        raise LockstepError(f"the run {which} failed ({status.reason}): {status.message}")
    return outcome.account


def compare(train: Callable[[Trial], Outcome], steps: int) -> int:
    """`train` makes one run, here or on a cluster."""
    calm = Trial(uuid.uuid4().hex, steps, [])
    say_on_stderr(f"training for up to {steps} steps with no fault")
    expected = _succeeded(train(calm), "with no fault")
    if expected.steps < 2:
        raise LockstepError(
            f"the script has committed {plural(expected.steps, 'step')}, so nothing could be"
            " recovered: in a loop of your own, call lockstep.resume and run.commit"
        )
    kills = plan_kills(expected.ranks, expected.steps)
    say_on_stderr(
        "training again, and killing " + ", ".join(f"rank {r} in step {s}" for r, s in kills)
    )
    outcome = train(dataclasses.replace(calm, kills=kills))
    got = _succeeded(outcome, "with kills")
    if outcome.status.failures < len(kills):
        raise LockstepError(f"only {outcome.status.failures} of the {len(kills)} kills came about")
    if differing := differences(expected.values, got.values):
        say_on_stderr("training once more with no fault, to see what depends on the clock")
        control = _succeeded(train(calm), "with no fault")
        if unsteady := differences(expected.weights, control.weights):
            raise LockstepError(
                f"{unsteady[0]} differs between two runs with no fault: make the script"
                " deterministic, as with torch.use_deterministic_algorithms(True)"
            )
        unsteady = differences(expected.values, control.values)
        differing = [name for name in differing if name not in set(unsteady)]
    if differing:
        name, *others = differing
        more = f"; so do {listed(others, 3)}" if others else ""
        values = (one.values.get(name, "missing") for one in (got, expected))
        raise LockstepError(
            "{} differs: it is {} after the kills, and {} without{}".format(name, *values, more)
        )
    print(
        f"Verified: after {plural(len(kills), 'kill')} in {expected.steps} steps, the weights, the"
        " variables, the metrics and the files are those of a run with no fault"
    )
    return exit_codes.SUCCEEDED


def verify(options: argparse.Namespace) -> int:
    (job, *_), project = request_of(options).load(brings_project=False)
    check_verifiable(job.spec, options.steps)
    job.spec, notices = adapt(job.spec)
    for notice in notices:
        say_on_stderr(notice)
    with tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True) as scratch:
        # Every run has the same paths, which may be in what it writes.
        folder = Path(scratch, "verify")
        return compare(lambda trial: _train(job, project, trial, folder), options.steps)


def _train(given: Job, project: Project | None, trial: Trial, scratch: Path) -> Outcome:
    shutil.rmtree(scratch, ignore_errors=True)
    (output := scratch / "run").mkdir(parents=True)
    job = dataclasses.replace(copy.deepcopy(given), uid=str(uuid.uuid4()))
    workdir = workspace.prepare(job, project, scratch, lambda _: None)
    if (here := Path.cwd()) == workdir.path:
        workdir.path = scratch / "files"
        try:
            sandbox.copy_folder(here, workdir.path)
        except OSError as error:
            problem = f"cannot copy {error.filename}: {error.strerror}"
            raise UsageError(f"{problem}; name the project's folder with --files") from None
    env = [EnvVar(name=name, value=value) for name, value in variables_of(trial).items()]
    job.spec = job.spec.model_copy(
        update={
            "command": sandbox.redirect(job.spec.command or [], here, workdir.path),
            "env": [*job.spec.env, *env],
            "backoff_limit": max(job.spec.backoff_limit, len(trial.kills)),
        }
    )
    before, log = sandbox.stamps(workdir.path), io.StringIO()
    driver = LocalDriver(job, workdir, str(output), Display(log, workers=job.spec.workers), None)
    status = asyncio.run(run.drive(driver))
    files = {
        path.relative_to(folder).as_posix(): path
        for folder in (output, workdir.path)
        for path, stamp in sandbox.stamps(folder).items()
        if before.get(path) != stamp
    }
    return Outcome(status, Account(files), log.getvalue())
