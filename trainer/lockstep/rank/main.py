"""A rank's process, from fork to exit."""

import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import torch
from pydantic import ValidationError

from lockstep import notices
from lockstep.collectives.gpu import Gpu
from lockstep.errors import BadInput, DeviceFault
from lockstep.protocol.rank_messages import AGENT_VARIABLE, JOB_VARIABLE, Exiting, Raised
from lockstep.rank import lifetime
from lockstep.rank.rounds import Rounds
from lockstep.rank.tracebacks import describe
from lockstep.recovery import device_check
from lockstep.recovery.link import Link
from lockstep.text import shortened
from lockstep.training import kernels
from lockstep.training.build import build
from lockstep_api import problems
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT, DEVICE_CHECK
from lockstep_api.train import Train


def main(link: Link) -> NoReturn:
    lifetime.leave_stopping_to_the_agent()
    notices.send_to(link.notice)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _ignore_breakpoint
    del os.environ[AGENT_VARIABLE]  # the recipe's own children are no ranks
    code = 1
    try:
        job = Assignment.model_validate_json(os.environ.pop(JOB_VARIABLE))
        prepare(link, job, int(os.environ["LOCAL_RANK"])).run()
        code = 0
    except BadInput as error:
        link.send(Exiting(Raised(BAD_INPUT, shortened(str(error)))))
    except DeviceFault as error:
        link.send(Exiting(Raised(DEVICE_CHECK, str(error))))
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if isinstance(exit.code, str):
            link.send(Exiting(Raised("Error", shortened(exit.code))))
    except Exception as error:
        link.send(Exiting(Raised("Exception", describe(error))))
    except BaseException:
        traceback.print_exc()
    lifetime.exit_process(code)


def prepare(link: Link, job: Assignment, local_rank: int) -> Rounds:
    """Builds the recipe."""
    sys.path.insert(0, str(Path.cwd()))
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    train = _train(job)
    kernels.configure(train)
    # By the spec, not by what is visible: every rank must arrive at the same backend.
    gpu = Gpu(local_rank, joins_again=train.recovery == "inPlace") if job.uses_gpus else None
    if job.has_device_claims and not gpu:
        notices.warn("training on CPUs: the pod's ResourceClaims have given it no GPU device")
    device = gpu.device if gpu else torch.device("cpu")
    device_check.check(device)
    return Rounds(link, job, build(train, device), gpu)


def _ignore_breakpoint(*_: object, **__: object) -> None:
    notices.warn("breakpoint() has no terminal here, and is ignored: use lockstep run --debug")


def _train(assignment: Assignment) -> Train:
    try:
        return assignment.train()
    except ValidationError as error:
        details = problems.describe(error, Train, "spec.train")
        raise BadInput(f"the image's Lockstep is too old for this job:\n{details}") from None
