"""`lockstep run --debug`: the only rank, unsupervised, so that a debugger has the terminal."""

import bdb
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from lockstep import BadInput, notices
from lockstep.agent.allocator import Allocator
from lockstep.agent.run_folder import RunFolder
from lockstep.agent.services import Services
from lockstep.agent.snapshot_cache import SnapshotCache
from lockstep.protocol.messages import Metrics
from lockstep.protocol.rank_messages import Command, Finished, Measured, Notice, Start
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.wire import Wire
from lockstep.rank import lifetime
from lockstep.rank.main import prepare
from lockstep.recovery.link import Link
from lockstep.storage.folder import Folder
from lockstep_api.job import Assignment
from lockstep_api.text import printable

_HOST = "127.0.0.1"
_LINE_SECONDS = 2


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _Rank:
    """As the agent's services know one."""

    def __init__(self, wire: Wire) -> None:
        self.granted: dict[int, SharedFile] = {}
        self.send = wire.send


def _serve(wire: Wire, services: Services) -> None:
    """Takes the agent's place, and prints what the rank would tell that."""
    line_due = 0.0
    rank = _Rank(wire)
    for message, file in wire.messages():
        if services.handle(message, file, rank):
            continue
        if isinstance(message, Notice):
            notices.notice(message.text)
        elif isinstance(message, Finished):
            print(
                printable(f"{'Failed' if message.has_diverged else 'Succeeded'}: {message.message}")
            )
            wire.send(Command("pause"))
        elif isinstance(message, Measured) and time.monotonic() >= line_due:
            line_due = time.monotonic() + _LINE_SECONDS
            print(printable(Metrics.model_validate(message.metrics).progress.line()))


def _train(job: Assignment) -> None:
    """An exception is not retried, and reaches the caller."""
    allocator = Allocator(job, notices.notice)
    allocator.pids = lambda: [os.getpid()]
    cache = SnapshotCache(_HOST, allocator.new_file, lambda: None)
    location = Folder(os.environ["LOCKSTEP_RUN_DIR"])
    folder = RunFolder(location, job, cache, allocator.new_file, notices.notice, lambda: None)
    services = Services(cache, folder, allocator)
    ours, agents = socket.socketpair()
    link, wire = Link(ours, can_abort=True), Wire(agents)
    threading.Thread(target=_serve, args=[wire, services], daemon=True).start()
    rounds = prepare(link, job, local_rank=0)
    wire.send(Start(1, 1, rank=0, size=1, host=_HOST, endpoint=cache.endpoint, resumes=True))
    signals = link.next_round()
    assert signals
    group = rounds.group_for(signals)
    try:
        rounds.take_part(group)
    finally:
        folder.close(is_last_copy=False, has_failed=False).result()
        group.drop()


def main() -> int:
    job = Assignment.model_validate_json(Path(sys.argv[1]).read_bytes())
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    notices.send_to(_say)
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
