"""A rank's process, from fork to exit."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from io import BufferedRandom
from pathlib import Path
from typing import NoReturn

import torch
from pydantic import ValidationError

from lockstep import notices
from lockstep.collectives.gpu import Gpu
from lockstep.errors import BadInput
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import Raised
from lockstep.rank import lifetime
from lockstep.recovery.link import AgentLink
from lockstep.recovery.replicas import FaultyReplica
from lockstep.recovery.replicated import ReplicatedRecovery
from lockstep.recovery.sharded import ShardedRecovery
from lockstep.recovery.tracebacks import describe
from lockstep.text import shortened
from lockstep.training import kernels
from lockstep.training.build import build
from lockstep.training.loop import BuiltInLoop
from lockstep.training.state import TrainingState
from lockstep_api import problems
from lockstep_api.job import Assignment
from lockstep_api.ledger import BAD_INPUT, REPLICA_MISMATCH
from lockstep_api.train import Train


def main(
    connection: socket.socket,
    job: str,
    worker: int,
    local_rank: int,
    stacks: BufferedRandom,
    heartbeat: Heartbeat,
    shared_memory: BufferedRandom,
    from_snapshot: bool,
) -> NoReturn:
    faulthandler.enable(stacks.fileno())
    faulthandler.register(signal.SIGUSR1, stacks.fileno())
    lifetime.leave_stopping_to_the_agent()
    link, code = AgentLink(connection), 1
    notices.send_to(link.notice)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _ignore_breakpoint
    try:
        assignment = Assignment.model_validate_json(job)
        set_environment(assignment, worker, local_rank)
        train = _train(assignment)
        kernels.configure(train)
        # By the spec, not by what is visible: every rank must arrive at the same backend.
        gpu = Gpu(local_rank) if assignment.uses_gpus else None
        if assignment.has_device_claims and not gpu:
            notices.warn("training on CPUs: the pod's ResourceClaims have given it no GPU device")
        heartbeat.beat(Activity.BUILDING)
        built = build(train, gpu.device if gpu else torch.device("cpu"))
        shared = assignment, link, heartbeat, gpu, shared_memory
        if isinstance(built, TrainingState) and built.registry.is_replicated:
            ReplicatedRecovery(BuiltInLoop(built), *shared, from_snapshot=from_snapshot).run()
        else:
            ShardedRecovery(lambda group: BuiltInLoop(built.in_group(group)), *shared).run()
        code = 0
    except BadInput as error:
        link.send(Raised(reason=BAD_INPUT, message=shortened(str(error)), exiting=True))
    except FaultyReplica as error:
        link.send(Raised(reason=REPLICA_MISMATCH, message=str(error), exiting=True))
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if isinstance(exit.code, str):
            link.send(Raised(reason="Error", message=shortened(exit.code), exiting=True))
    except Exception as error:
        link.send(Raised(reason="Exception", message=describe(error), exiting=True))
    except BaseException:
        traceback.print_exc()
    lifetime.exit_process(code)


def _ignore_breakpoint(*_: object, **__: object) -> None:
    notices.warn("breakpoint() has no terminal here, and is ignored: use lockstep run --debug")


def _train(assignment: Assignment) -> Train:
    try:
        return assignment.train()
    except ValidationError as error:
        details = problems.describe(error, Train, "spec.train")
        raise BadInput(f"the image's Lockstep is too old for this job:\n{details}") from None


def set_environment(assignment: Assignment, worker: int, local_rank: int) -> None:
    processes = assignment.processes
    os.environ.update(
        RANK=str(worker * processes + local_rank),
        WORLD_SIZE=str(assignment.spec["workers"] * processes),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(processes),
    )
    sys.path.insert(0, str(Path.cwd()))
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
