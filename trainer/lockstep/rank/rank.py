"""The recovery protocol as a rank sees it: join, agree on a state, train, and start over."""

import contextlib
import os
import traceback
from pathlib import Path

import torch

import lockstep
from lockstep.errors import BadInput, Interrupted
from lockstep.gpus import Gpu
from lockstep.group import transfer
from lockstep.group.group import Group, is_group_error
from lockstep.protocol import Join, Mark, Notice, Raised
from lockstep.pulse import Activity, Pulse
from lockstep.rank.link import AgentLink
from lockstep.rank.parted import NeedsFreshProcess, PartedStart
from lockstep.runs.fences import Author
from lockstep.runs.folder import Folder
from lockstep.runs.parts import PartWriter
from lockstep.runs.writer import Writer
from lockstep.training import kernels, placement
from lockstep.training.build import build_state
from lockstep.training.loop import Loop
from lockstep.training.saving import PartSaver, Saver
from lockstep_api.job import Assignment
from lockstep_api.train import Train


def describe(error: BaseException) -> str:
    """The traceback from the first frame that is not Lockstep's, if there is one."""
    summary = traceback.TracebackException.from_exception(error)
    ours = str(Path(lockstep.__file__).parent) + os.sep
    foreign = [i for i, frame in enumerate(summary.stack) if not frame.filename.startswith(ours)]
    del summary.stack[: foreign[0] if foreign else 0]
    return "".join(summary.format())


class Rank:
    def __init__(
        self, job: Assignment, train: Train, gpu: Gpu | None, link: AgentLink, pulse: Pulse
    ) -> None:
        self._job, self._gpu, self._link, self._pulse = job, gpu, link, pulse
        pulse.beat(Activity.BUILDING)
        self._state = build_state(train, gpu.device if gpu else torch.device("cpu"))
        pulse.beat(Activity.IDLE)
        self._synced_in: int | None = None
        self._writer: Writer | None = None
        self._retired: list[Writer] = []
        self._wrote_in = 0
        self._describes_gpu = os.environ["LOCAL_RANK"] == "0"

    def run(self) -> None:
        self._link.send(Join(parted=self._state.resumes_each_round))
        while signals := self._link.next_round():
            group = Group(signals, self._state.device, self._pulse)
            join = self._attempt(group)
            self._pulse.beat(Activity.WAITING_FOR_PEERS)
            group.drop()
            if self._gpu:
                self._gpu.show_warnings()
                self._gpu.probe()  # NCCL reports a broken context as it would a lost peer
            self._pulse.beat(Activity.IDLE)
            if self._synced_in is not None:
                books = self._state.books
                join.mark = Mark(books.step, books.evaluated, self._synced_in)
            self._link.send(join)
        if self._writer and self._link.save_at_exit and self._synced_in is not None:
            self._writer.save(self._state.books.step, self._state.export)
        for retired in self._retired:
            retired.wait()
        if self._writer:
            self._writer.close()

    def _attempt(self, group: Group) -> Join:
        try:
            self._take_part(group)
        except (Exception, Interrupted) as error:
            # After an abort, code on a GPU may have run on partial data, and failed for that.
            after_abort = group.on_gpu and group.signals.aborted
            by_peer = after_abort or isinstance(error, Interrupted) or is_group_error(error)
            if (by_peer and self._state.torn) or isinstance(error, NeedsFreshProcess):
                self._link.send(Raised(reason="", message="", exiting=True, blameless=True))
                raise SystemExit(1) from None
            if by_peer:
                return Join(orderly=group.signals.paused, error=str(error) or None)
            kernels.refuse_if_nondeterministic(error, self._state.train)
            # After a CUDA error the context is of no further use.
            spoilt = self._state.torn or isinstance(error, torch.AcceleratorError)
            if spoilt or isinstance(error, BadInput):
                raise
            self._link.send(Raised(reason="Exception", message=describe(error)))
            return Join(orderly=False)
        return Join()

    def _take_part(self, group: Group) -> None:
        round, state = group.signals.round, self._state
        os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), MASTER_ADDR=round.host)
        writer = self._take_desk(group)
        group.form(self._link.send)
        if self._gpu and self._describes_gpu and not round.farewell:
            self._notice(self._gpu.describe(group.size))
            self._describes_gpu = group.size == 1  # there is no transport to name yet
        if state.parted:
            self._train_in_parts(group, writer)
            return
        if round.resume and writer:
            self._resume(writer, group)
        if transfer.Route.of_round(group).needs_this_rank:
            self._transfer_state(group)
        self._synced_in, self._pulse.step = round.number, state.books.step
        if writer:
            writer.begin(state.books.step, ranks=None if round.farewell else group.size)
        if not round.farewell:
            Loop(state, group, writer, Saver(state, group, writer), self._link.send).run()
            return
        if writer and self._job.durable:
            writer.save(state.books.step, state.export)
        with contextlib.suppress(Interrupted):
            group.barrier()

    def _transfer_state(self, group: Group) -> None:
        round, state = group.signals.round, self._state
        if group.rank == round.source:
            transfer.send(group, state.export())
        elif group.rank not in round.receivers:
            transfer.receive(group, transfer.nowhere)
        elif group.on_gpu and self._synced_in is None:
            with state.changing():
                saved = transfer.receive(group, placement.in_place(state.recipe, state.device))
            state.load(saved)
        else:
            state.load(transfer.receive(group))

    def _train_in_parts(self, group: Group, writer: Writer | None) -> None:
        """Such a rank never offers its state, so each of its rounds is one that resumes."""
        state, job, round = self._state, self._job, group.signals.round
        shared = job.durable or group.size <= job.processes
        folder = Folder(os.environ["LOCKSTEP_RUN_DIR"]) if shared else None
        with self._pulse.during(Activity.WAITING_FOR_STORAGE):
            for retired in self._retired:
                retired.wait()  # it may be completing the checkpoint to resume from
        PartedStart(state, group, writer, folder, self._notice).run()
        state.books.begin_job(job.uid)
        self._pulse.step = state.books.step
        if writer:
            writer.begin(state.books.step, ranks=group.size)
        author = Author(job.uid, round.generation, round.number)
        parts = PartWriter(folder, author, group.signals, self._notice) if folder else None
        try:
            Loop(
                state, group, writer, PartSaver(state, group, writer, parts), self._link.send
            ).run()
        finally:
            if parts:
                parts.close()

    def _notice(self, text: str) -> None:
        self._link.send(Notice(text=text))

    def _take_desk(self, group: Group) -> Writer | None:
        """A writer carries on only if no other has been appointed in between."""
        round = group.signals.round
        appointed = group.rank == round.writer
        if self._writer and (not appointed or round.resume or self._wrote_in != round.number - 1):
            self._writer.retire()
            self._retired = [one for one in (*self._retired, self._writer) if one.busy]
            self._writer = None
        if appointed:
            self._wrote_in = round.number
            author = Author(self._job.uid, round.generation, round.number)
            location = os.environ["LOCKSTEP_RUN_DIR"]
            self._writer = self._writer or Writer(location, self._job, author, self._link.send)
        return self._writer

    def _resume(self, writer: Writer, group: Group) -> None:
        with self._pulse.during(Activity.WAITING_FOR_STORAGE):
            saved = writer.resume(
                group.size, self._state.plan.total_steps, sleep=group.signals.sleep
            )
        if saved is None:
            self._state.load_initial_weights()
        for notice in self._state.load(saved) if saved else []:
            self._notice(notice)
        self._state.books.begin_job(self._job.uid)
