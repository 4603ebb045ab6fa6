"""Does what a rank asks of its agent's snapshot cache and of the run's folder."""

import dataclasses
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from lockstep.agent.allocator import Allocator
from lockstep.agent.run_folder import RunFolder
from lockstep.agent.snapshot_cache import SnapshotCache
from lockstep.errors import BadInput, Damaged
from lockstep.protocol import rank_messages as said
from lockstep.protocol.rank_messages import RankMessage, Reply
from lockstep.protocol.shared_file import SharedFile
from lockstep.protocol.snapshots import Snapshot
from lockstep.storage import access
from lockstep.storage.background import in_background


class Caller(Protocol):
    """A training process."""

    granted: dict[int, SharedFile]
    """The files that it is filling, by request. While they are here, their room counts as taken."""

    def send(self, message: RankMessage, file: SharedFile | None = None) -> None: ...


class Services:
    """None of this is the supervisor's to decide, and none of it blocks the caller."""

    def __init__(self, cache: SnapshotCache, folder: RunFolder, allocator: Allocator) -> None:
        self._allocator = allocator
        self._cache = cache
        self._folder = folder
        self._writer = folder.writer

    def handle(self, message: RankMessage, file: SharedFile | None, caller: Caller) -> bool:
        """False for a message that is the supervisor's."""
        match message:
            case said.Locate():
                return False
            case said.NeedsRoom():
                in_background(partial(self._allocator.judge, message, self._cache.files))
            case said.Allocate():
                self._grant(message, caller)
            case said.Filled(number):
                caller.granted.pop(number, None)
            case said.Written(snapshot, is_checkpoint=True) if file:
                self._folder.add_share(snapshot, file, *snapshot.version.origin)
            case said.CheckPassed(version):
                self._cache.drop_checked(but=version)
            case said.Written(snapshot) if file and snapshot.is_checked:
                self._cache.add_checked(snapshot, file)
            case said.Written(snapshot) if file:
                self._cache.add(snapshot, file)
            case said.Withdrawn(id):
                self._cache.drop(lambda snapshot: snapshot.id == id)
            case said.BeginRun():
                self._folder.begin(message, caller.send)
            case said.Log(entry):
                self._writer.log(entry, file.open().read() if file else b"")
            case said.WriteFile(name) if file:
                self._writer.add_file(name, file)
            case said.Diverged(step):
                self._writer.checkpoints.discard_from(step)
            case said.Request():
                self._work_on(message).add_done_callback(partial(self._reply, message, caller))
            case _:
                return False
        return True

    def _grant(self, request: said.Allocate, caller: Caller) -> None:
        def grant() -> None:
            try:
                file = self._allocator.new_file(request.nbytes, is_vital=request.is_vital)
            except OSError as error:
                caller.send(Reply(request.number, error=error.strerror or str(error)))
                return
            caller.granted[request.number] = file
            caller.send(Reply(request.number), file)

        in_background(grant)  # a disk can be slow to make a file

    def _work_on(self, request: said.Request) -> Future[Snapshot] | Future[Reply]:
        match request:
            case said.Fetch(snapshot, waits):
                return self._cache.fetch(snapshot, waits=waits)
            case said.Download(path):
                return self._folder.download(path)
        return in_background(partial(self._answer, request))

    def _answer(self, request: said.Request) -> Reply:
        """Blocks."""
        match request:
            case said.OpenRun():
                return self._folder.open(request)
            case said.Replicate(id, holder):
                self._cache.replicate(id, holder)
            case said.AwaitCheckpoints(step):
                are_written = self._writer.await_checkpoints(step)
                return Reply(
                    paths=self._writer.stored_frozen, error=None if are_written else "busy"
                )
            case said.Flush(is_final=False) if not self._writer.flush_files():
                return Reply(error="some files are not written yet")
            case said.Flush(is_final=True) if error := self._writer.flush(is_final=True):
                raise error
        return Reply()

    def _reply(
        self, request: said.Request, caller: Caller, done: Future[Snapshot] | Future[Reply]
    ) -> None:
        try:
            result = done.result()
            reply = result if isinstance(result, Reply) else Reply(snapshot=result)
        except BadInput as error:
            reply = Reply(error=str(error), error_kind="badInput")
        except Damaged as error:
            reply = Reply(error=str(error), error_kind="damaged")
        except Exception as error:  # the stores' libraries have no common base
            is_transfer = isinstance(request, said.Fetch | said.Replicate)
            reply = Reply(
                error=str(error) if is_transfer else access.describe(self._writer.folder, error)
            )
        file = None
        is_read_next = isinstance(request, said.Fetch) and not request.waits
        if is_read_next and reply.snapshot and reply.snapshot.endpoint == self._cache.endpoint:
            file = self._cache.file_of(reply.snapshot.id)
        caller.send(dataclasses.replace(reply, number=request.number), file)
