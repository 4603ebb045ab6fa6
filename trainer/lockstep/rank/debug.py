"""`lockstep run --debug`: the only rank, with no agent, so that a debugger has the terminal."""

import base64
import bdb
import sys
import time
import traceback
from pathlib import Path

import torch

from lockstep import BadInput, notices
from lockstep.collectives.gpu import Gpu
from lockstep.collectives.group import Group
from lockstep.collectives.signals import RoundSignals
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.messages import AnyMessage, Finished, Metrics, Notice, Put, Round, Start
from lockstep.rank import lifetime
from lockstep.rank.main import set_environment
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.client import ActiveRound
from lockstep.recovery.restore import Restorer
from lockstep.training import kernels
from lockstep.training.build import build
from lockstep.training.loop import BuiltInLoop
from lockstep_api.job import Assignment
from lockstep_api.text import printable

_LINE_SECONDS = 2


class _Log:
    """Prints what a rank would tell its agent."""

    def __init__(self) -> None:
        self._line_due = 0.0

    def write(self, message: AnyMessage) -> None:
        if isinstance(message, Notice):
            notices.notice(message.text)
        elif isinstance(message, Finished):
            print(printable(f"Succeeded: {message.message}"))
        elif isinstance(message, Metrics) and time.monotonic() >= self._line_due:
            self._line_due = time.monotonic() + _LINE_SECONDS
            print(printable(message.progress.line()))


def _train(job: Assignment) -> None:
    """An exception is not retried, and reaches the caller."""
    roles = {"source": 0, "receivers": [], "writer": 0, "resume": True}
    round = Round.model_validate(
        {"number": 1, "generation": 1, "size": 1, "host": "127.0.0.1", **roles}
    )
    signals, log = RoundSignals(Start(round=round, rank=0)), _Log()

    def tell(message: AnyMessage) -> None:
        if isinstance(message, Put):
            signals.put(message.key, base64.b64decode(message.value))
        elif isinstance(message, Finished):
            signals.pause()
        log.write(message)

    kernels.configure(train := job.train())
    device = Gpu(0).device if job.uses_gpus else torch.device("cpu")
    built, group = build(train, device), Group(signals, device, Heartbeat())
    group.form(tell)
    loop = BuiltInLoop(built.in_group(group))
    checkpointer = Checkpointer(loop.registry, loop.frozen, job, group.heartbeat, tell)
    try:
        checkpointer.enter(group)
        Restorer(loop, checkpointer, job.uid, notices.notice).restore(group)
        checkpointer.begin(loop.position.step)
        loop.train(ActiveRound(group, checkpointer, checkpointer.writer, tell))
    finally:
        checkpointer.close(is_last_copy=False)
        checkpointer.leave()
        group.drop()


def main() -> int:
    job = Assignment.model_validate_json(Path(sys.argv[1]).read_bytes())
    set_environment(job, worker=0, local_rank=0)
    try:
        _train(job)
    except BadInput as error:
        print(printable(f"lockstep: {error}"), file=sys.stderr)
        return 2
    except (bdb.BdbQuit, KeyboardInterrupt):
        return 130
    except (Exception, SystemExit):
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    lifetime.exit_process(main())
