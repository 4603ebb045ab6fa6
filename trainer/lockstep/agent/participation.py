"""A worker's part in one round: its ranks enter, train, and leave in one of the three ways."""

from collections.abc import Iterator

from lockstep.agent.hangs import JobProgress
from lockstep.agent.ports import Owner, Rendezvous, World
from lockstep.agent.rank import EXIT_SECONDS, Rank, State, way_after
from lockstep.agent.script_round import ScriptRound, training_ranks
from lockstep.agent.shard_requests import ShardRequests
from lockstep.agent.timing import Clock
from lockstep.protocol.messages import Order, Round
from lockstep.protocol.rank_messages import Command, Join, Put, Start
from lockstep.protocol.snapshots import Endpoint, Snapshot
from lockstep_api.job import Assignment
from lockstep_api.ledger import Way

# Between SIGTERM and SIGKILL for a script, by whether the end of the round was planned.
_TERM_SECONDS = {True: 30, False: 3}
# A script whose ranks do not stop together in this time, and that of two steps, is in something
# long such as an evaluation. All of them have the same state there anyway.
_PAUSE_SECONDS = 2
_MAX_PAUSE_SECONDS = 15
# In a job of more workers, even a lone rank's agent fetches the state, so that it can serve others.
_FEW_WORKERS = 4
_LARGE_BYTES = 256 * 2**20


def is_read_at_source(job: Assignment, snapshot: Snapshot, own: Endpoint) -> bool:
    """Whether a worker does without its own copy of a large state that is on the same machine.

    A copy is for hiding the network's time behind the ranks' start, and for sharing among them.
    """
    is_near = snapshot.endpoint.host == own.host
    return is_near and job.processes == 1 and snapshot.nbytes >= _LARGE_BYTES


class Participation:
    """It lasts until the round is over and none of the worker's processes is still in it."""

    def __init__(
        self, owner: Owner, world: World, order: Order, index: int, ranks: list[Rank], clock: Clock
    ) -> None:
        """`ranks` is the supervisor's list, to which a script's processes are added."""
        assert order.round
        self._owner = owner
        self._job = owner.job
        self._world = world
        self._clock = clock
        self._ranks = ranks
        self.round: Round = order.round
        self.index = index
        self.order = order
        """The leader's latest."""
        self.is_over = False
        self.is_planned = False
        self.has_failed = False
        self._stopping_since: float | None = None
        self._paused_at: float | None = None
        self.script: ScriptRound | None = None
        self._rendezvous: Rendezvous | None = None
        self._launched: list[Rank] = []
        """The ranks of the launcher that is waiting."""
        self._launches = 0
        self._task: Iterator[None] | None = None
        """What a script's round is waiting for."""
        self._is_cleaning_up = False
        self._is_finishing = False
        self.shard_requests = ShardRequests(self.round.state.version if self.round.state else None)
        self._enter()

    def _enter(self) -> None:
        round, world = self.round, self._world
        world.snapshots.round = round.number, round.generation
        world.run_folder.enter_round(round, is_writer=self.index == round.writer)
        if state := round.state:
            lacking = not self._ranks or any(rank.version != state.version for rank in self._ranks)
            is_alone = len(self._ranks) == 1 and round.size <= _FEW_WORKERS
            is_near = is_read_at_source(self._job, state, world.snapshots.endpoint)
            if lacking and not (is_alone or is_near):
                world.snapshots.fetch(state)  # while the ranks connect, or build a model
        if self._job.is_script:
            self.script = ScriptRound(self._owner, world, round, self.index, self._clock)
            self._task = self._start_script(self.script)
            return
        for rank in self._ranks:
            rank.enter_round(self.index * self._job.processes + (rank.local_rank or 0))
            self.send_start(rank)

    def _start_script(self, script: ScriptRound) -> Iterator[None]:
        processes = self._world.processes
        processes.warm_up(self.index, self.round.size)
        rendezvous = self._rendezvous = yield from script.meet()
        starts_ranks = processes.count == self._job.processes
        for local_rank in range(processes.count):
            number = self.index * processes.count + local_rank if starts_ranks else None
            rank = Rank(processes.start(local_rank, rendezvous), local_rank, number, self._clock)
            rank.enter_round(number)
            self._ranks.append(rank)

    def start_launched(self, count: int) -> None:
        if self.is_over or self._rendezvous is None:
            return
        command = self._children[0]
        command.number = None
        command.has_launched = True
        self._launches += 1
        self._launched = []
        for local_rank in range(count):
            number = self.index * count + local_rank
            process = self._world.processes.start_launched(local_rank, self._rendezvous)
            rank = Rank(process, local_rank, number, self._clock)
            rank.enter_round(number)
            self._ranks.append(rank)
            self._launched.append(rank)

    def abandon_launch(self) -> None:
        """Ends its ranks, as the launcher would have. The command's exit code alone then counts."""
        if self.is_over or self.has_left:
            return
        launched, self._launched = self._launched, []
        for rank in launched:
            rank.is_in_round = False
            if rank.is_alive:
                rank.terminate(_TERM_SECONDS[True])

    def _release_launcher(self, script: ScriptRound) -> Iterator[None]:
        """As torchrun does, it waits for the other workers, whose files the next line may read."""
        yield from script.wait_for_all(f"launch-{self._launches}")
        self._world.processes.release_launcher()

    def send_start(self, rank: Rank) -> None:
        round, job = self.round, self._job
        start = Start(
            number=round.number,
            generation=round.generation,
            rank=rank.number or 0,
            size=round.size * job.processes,
            writer=round.writer * job.processes,
            host=round.host,
            endpoint=self._world.snapshots.endpoint,
            node=self._owner.node,
            is_writers_worker=self.index == round.writer,
            state=round.state,
            resumes=round.resumes,
            saved_step=round.saved_step,
            # A script may write checkpoints of its own, and the pod's disk is small.
            can_save=job.durable or not job.is_script,
            is_folder_shared=job.durable or round.size == 1,
            mismatch_step=self._owner.ledger.mismatch_step,
            job_uid=job.uid,
            allows_inexact_recovery=job.spec.get("allowInexactRecovery", False),
        )
        rank.process.send(start)

    @property
    def _inside(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.is_in_round and rank.is_alive]

    @property
    def _children(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.local_rank is not None]

    # From the leader.

    def obey(self, order: Order) -> None:
        self.order = order
        self.shard_requests.answer_from(order.parts)
        if not self._is_running:
            self.is_over = True
        elif order.pause and self._paused_at is None and not (self.is_over or self._has_broken):
            self._paused_at = self._clock()
            self.is_planned = True
            for rank in self._inside:
                if rank.has_joined:
                    rank.process.send(Command("pause"))

    def relay(self, put: Put) -> None:
        if self.script:
            self.script.receive(put)
            self._owner.changed()
            return
        for rank in self._inside:
            if rank.state is State.IN_ROUND:
                rank.process.send(put)

    def stop(self) -> None:
        """The worker is about to exit."""
        self.is_planned |= self._job.is_script and not (self.is_over or self.has_left)
        self.is_over = True
        self._stopping_since = self._clock()

    # Leaving.

    def way(self, rank: Rank, *, planned: bool) -> Way:
        way = way_after(self._job, planned=planned, is_sharded=rank.is_sharded)
        is_ending = self.order.final or self._stopping_since is not None
        # A recipe's process is then to exit by itself, and so to run its exit handlers.
        return "inPlace" if is_ending and way == "handover" and not self.script else way

    def note_join(self, rank: Rank, join: Join) -> None:
        """From a recipe's rank that has come out of the round."""
        # Sharded ranks agree on a pause among themselves, maybe before this worker hears of it.
        self.is_planned |= rank.is_sharded and not (self.is_over or self._has_broken)
        self.has_failed = True
        if rank.state is State.IN_ROUND:
            self.is_planned &= join.is_orderly
            if self.way(rank, planned=self.is_planned) != "inPlace":
                rank.pending_join = join
                return
        if rank.state in (State.IN_ROUND, State.ABORTING):
            rank.become_ready(join)

    @property
    def _has_broken(self) -> bool:
        """A sharded recipe's rank that has left may have done so for a pause."""
        if self.script or not any(rank.is_sharded for rank in self._ranks):
            return self.has_left
        return self.has_failed or any(rank.hang for rank in self._ranks)

    @property
    def has_left(self) -> bool:
        if self.has_failed or any(rank.has_left or rank.hang for rank in self._ranks):
            return True
        if not self.script or self._paused_at is None:
            return False
        # At their next commit the ranks compare their replicas, and leave by themselves.
        training = [rank for rank in self._inside if rank.is_sharded or rank.is_restored]
        is_alone = self.round.size * self._job.processes == 1
        if not training or (is_alone and not training[0].is_sharded):
            return True
        patience = _PAUSE_SECONDS + 2 * max(rank.beat.work_seconds for rank in training)
        return self._clock() - self._paused_at >= min(patience, _MAX_PAUSE_SECONDS)

    def advance(self) -> None:
        """Call it before the hand-over's own."""
        if self.is_over and not self._is_cleaning_up:
            self._task = None
            self.leave()
            for rank in self._inside:
                if rank.state is State.IN_ROUND:
                    rank.leave_round(self.way(rank, planned=self.is_planned))
                elif rank.state is State.EXITING:
                    rank.limit_exit()
        for rank in self._inside:
            if rank.state is State.ABORTING:
                self._break_off(rank)
            elif rank.state is State.FREEZING and self._is_late(rank):
                rank.kill()
        is_launch_over = self._launched and all(one.exit_code == 0 for one in self._launched)
        if self.script and is_launch_over and not (self.is_over or self.has_left):
            self._launched = []
            self._task = self._release_launcher(self.script)
        if self.script and self._has_succeeded and not (self._is_finishing or self.is_over):
            self._is_finishing = True
            self._save_final_state()
            self._task = self.script.finish(self._ranks)
        self._resume_task()

    def leave(self) -> None:
        """From now on the leader can rely on the snapshots that this worker lists."""
        self._world.snapshots.round = None
        self._world.run_folder.leave_round(is_planned=self.is_planned)

    def _resume_task(self) -> None:
        if self._task and next(self._task, "done"):
            self._task = None

    @property
    def _has_succeeded(self) -> bool:
        children = [rank for rank in self._children if rank.is_in_round]
        return bool(children) and all(one.exit_code == 0 for one in children) and not self.has_left

    def _save_final_state(self) -> None:
        """What the ranks handed over as they exited. Each worker saves its own shards."""
        origin = self.round.number, self.round.generation
        held = [one for one in self._world.snapshots.held if one.is_primary]
        ours = [one for one in held if one.version.origin == origin or not one.shards]
        last = max((one.version for one in ours), default=None)
        is_writer = self.index == self.round.writer

        def is_mine(one: Snapshot) -> bool:
            return one.version == last and (is_writer or one.shard is not None)

        if self._job.durable:
            self._world.run_folder.save(list(filter(is_mine, ours)), *origin)

    @property
    def _may_harm_others(self) -> bool:
        """On NCCL an abort or a kill can spoil a neighbour's state, so it waits for the leader."""
        return self._job.uses_gpus and (self._is_running or not self.order.unblock)

    @property
    def _is_running(self) -> bool:
        """As far as the leader has said."""
        return self.order.origin == (self.round.number, self.round.generation)

    @property
    def _is_out_of_time(self) -> bool:
        since = self._stopping_since
        return since is not None and self._clock() - since >= EXIT_SECONDS

    def _is_late(self, rank: Rank) -> bool:
        return self._is_out_of_time and rank.silent_seconds >= EXIT_SECONDS

    def _break_off(self, rank: Rank) -> None:
        if self._is_late(rank):
            rank.freeze()
        elif self._may_harm_others:
            return
        elif self._job.uses_gpus and not self.order.all_present:
            rank.freeze()
        else:
            rank.unblock()

    def end_frozen_ranks(self) -> None:
        """Call it once the hand-over has all that it wants of them."""
        inside = self._inside
        has_state = any(rank.has_joined for rank in self._ranks)
        has_exiting_rank = any(rank.exiting for rank in training_ranks(self._ranks))
        must_wait = has_state and self._may_harm_others and not self._is_out_of_time
        for rank in (one for one in inside if one.state is State.FROZEN):
            error = rank.exiting and rank.exiting.error
            if rank.exiting and not error and not self.is_over:
                rank.stop(None)  # the script has come to its end
            elif must_wait:
                continue
            elif rank.exiting and (rank.local_rank is None or not (error and error.is_blameless)):
                rank.stop()
            elif rank.local_rank is None:
                continue  # it goes with the command that has started it
            elif rank.has_launched:
                self._end_wrapper(rank, is_to_exit=self.is_planned and not has_state)
            elif has_exiting_rank and rank not in training_ranks(self._ranks):
                rank.await_exit()  # a launcher, whose exit code is about to come
            elif has_state or rank.exiting:
                rank.kill()
            else:
                rank.terminate(_TERM_SECONDS[self.is_planned])  # it may want to save its own state

    def _end_wrapper(self, command: Rank, *, is_to_exit: bool) -> None:
        """A shell that traps SIGTERM expects its ranks to have saved their state by then."""
        if not is_to_exit:
            command.kill()  # which leaves it waiting for the next round, if it can
        elif not any(rank.is_alive for rank in self._children if rank is not command):
            command.terminate(_TERM_SECONDS[True])

    def is_safe(self, *, is_handed_over: bool) -> bool:
        """Whether nothing that other workers do can harm a state here any more."""
        return is_handed_over and all(
            rank.has_acknowledged
            if rank.state is State.ABORTING
            else rank.state in (State.FROZEN, State.EXITING)
            for rank in self._inside
        )

    def is_done(self) -> bool:
        """Whether the worker is out of the round."""
        if any(rank.is_in_round and rank.is_alive for rank in self._children):
            return False
        if not self.script:
            return True
        # A launcher may have died before the ranks that it started have handed over.
        is_handing_over = any(r.state is State.FREEZING or r.is_writing for r in self._inside)
        if not self.is_over or is_handing_over:
            return False
        if not self._is_cleaning_up:
            self._is_cleaning_up = True
            self._task = self.script.clean_up(is_planned=self.is_planned)
            self._resume_task()
        return self._task is None

    def job_progress(self) -> JobProgress:
        return self.script.job_progress() if self.script else JobProgress()
