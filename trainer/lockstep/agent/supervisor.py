"""Keeps a worker's ranks running, and their state alive, through one round after another.

    BUILDING -> READY -> IN_ROUND -> BUILDING, or READY again

To the leader, all of a worker's ranks are one member. A recipe's ranks are built before their
round, and may stay for the next. A script's are started in each round, and never outlive it.
"""

import dataclasses
from concurrent.futures import Future

from lockstep.agent import failures, hangs
from lockstep.agent.failures import Exit, FailureCause, Failures
from lockstep.agent.handover import Handover
from lockstep.agent.participation import Participation, is_read_at_source
from lockstep.agent.ports import Owner, Process, World
from lockstep.agent.rank import Rank, State, way_after
from lockstep.agent.script_round import training_ranks
from lockstep.agent.timing import Clock
from lockstep.protocol import rank_messages as said
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.messages import (
    GroupError,
    MemberState,
    MemberStatus,
    Metrics,
    Order,
    Outcome,
    SaveOrder,
)
from lockstep.protocol.snapshots import StateVersion
from lockstep_api.ledger import BAD_INPUT, DIVERGED, UNPROTECTED
from lockstep_api.roster import WorkerId

# A script may answer the loss of a peer with an exit code. This is for the news of that loss.
_SETTLE_SECONDS = 0.3
_REFETCH_SECONDS = 1
_SNAPSHOT_TRIES = 3
# A worker that accuses its machine starts nothing for this long, so that the operator can move it
# before its failures use up the budget.
_MOVE_SECONDS = 20
_SECOND_SCRIPT = (
    "two processes of one rank call lockstep.resume: remove mp.spawn, since Lockstep starts each"
    " rank itself, or give each script of the command a job of its own"
)
_ASKS_LATER = "a later script of the command calls lockstep.resume, and a job has one state"


@dataclasses.dataclass
class _Stop:
    """The worker is to exit."""

    saves: bool
    closing: Future[None] | None = None


class Supervisor:
    """The state machine of a worker's ranks. Every method returns at once."""

    def __init__(self, owner: Owner, id: WorkerId, world: World, clock: Clock) -> None:
        self._owner = owner
        self._job = owner.job
        self._id = id
        self._world = world
        self._clock = clock
        self.ranks: list[Rank] = []
        self.failures = Failures(id[0], owner.node, clock)
        self._handover = Handover(world.snapshots)
        self._is_handed_over = True
        self._part: Participation | None = None
        self._status = MemberStatus()
        self._order = Order()
        self._fetch_at = 0.0
        self._last_save: SaveOrder | None = None
        self._stop: _Stop | None = None
        self._start_at = 0.0
        self._awaits_move_until = 0.0
        self._rolled_back: tuple[int, int] | None = None
        """The round, with its generation, whose replicas have differed."""
        self._step_at = 0.0
        self._furthest_failure = 0
        self._failed_loads: set[int] = set()
        """The join numbers of the rounds in which a rank could not load its state."""
        self._plain_exits: list[tuple[FailureCause, float]] = []
        self._told: object = None
        self.is_warm = False
        """Whether the worker has ever been ready, or has a failure to tell of."""
        world.processes.warm_up(id[0], self._job.spec.get("workers", 1))

    # From the leader.

    def obey(self, order: Order) -> None:
        if order.fetch != self._order.fetch:
            self._fetch_at = 0
        self._order = order
        if (save := order.save) and save != self._last_save:
            self._last_save = save
            self._world.run_folder.save(save.snapshots, save.round, save.generation)
        place = order.place
        if (
            order.round
            and place
            and place.join_number == self._status.join_number
            and self._is_ready
        ):
            self._enter_round(order, place.position)
        elif order.round and not self._part:
            self._world.run_folder.enter_round(order.round, is_writer=False)
        if self._part:
            self._part.obey(order)
        self.advance()

    def relay(self, put: said.Put) -> None:
        if self._part:
            self._part.relay(put)

    def _enter_round(self, order: Order, index: int) -> None:
        assert order.round
        round, status = order.round, self._status
        if (results := self._world.results) and self._job.is_script and index != status.index:
            results.needs_pull |= self._owner.ledger.has_files
        status.index = index
        status.round = round.number
        status.round_generation = round.generation
        status.round_size = round.size
        status.step = 0
        status.error = None
        status.handed_over = False
        if index == round.writer:
            status.last_wrote = round.number, round.generation
        self.ranks[:] = [rank for rank in self.ranks if rank.is_alive]
        self._part = Participation(self._owner, self._world, order, index, self.ranks, self._clock)

    def _drop_stale_state(self, order: Order) -> None:
        """Frees what earlier rounds have left, so that no later one prefers it to a checkpoint."""
        self._world.snapshots.drop(lambda one: one.version.origin != order.origin)
        if not (self._part or order.pause or order.is_released) and self._is_ready:
            for rank in self.ranks:
                if rank.version and rank.version.origin != order.origin:
                    rank.kill()

    def stop(self, *, save: bool) -> None:
        self._stop = _Stop(save)
        if self._part:
            self._part.stop()
        self.advance()

    # From the processes.

    def is_in_round(self, round: int) -> bool:
        """Whether that round of a script is the one that this worker is in."""
        return bool(self._part and self._part.script and self._part.round.number == round)

    def launch(self, ranks: int) -> None:
        """Starts the ranks that the command's launcher asks for."""
        if self._part:
            self._part.start_launched(ranks)

    def abandon_launch(self, round: int) -> None:
        """The launcher is gone, and its command has gone on without it."""
        if self._part and self.is_in_round(round):
            self._part.abandon_launch()

    def adopt(self, process: Process, number: int | None, round: int) -> bool:
        """One that a script has started. False if its round is over."""
        if not self.is_in_round(round):
            return False
        rank = Rank(process, None, number, self._clock)
        rank.enter_round(number)
        self.ranks.append(rank)
        self.advance()
        return True

    def _rank_of(self, process: Process) -> Rank | None:
        return next((one for one in self.ranks if one.process is process and one.is_alive), None)

    def hear(self, process: Process, message: said.RankMessage) -> None:
        if (rank := self._rank_of(process)) is None:
            if isinstance(message, said.Exiting):  # of a command that has outlasted its round
                process.send(said.Command("stop"))
            return
        match message:
            case said.Put() | said.Notice():
                self._owner.hear(message)
                return
            case said.Measured():
                self._owner.hear(Metrics.model_validate(message.metrics))
                return
            case said.Reported():
                rank.reported = message
                if self._part and self._part.script:
                    self._part.script.note_reports(self.ranks)
                return
            case said.Exiting():
                self._on_exiting(rank, message)
            case _ if rank.state is not State.EXITING:
                self._on_news(rank, message)
        self.advance()

    def _on_news(self, rank: Rank, message: said.RankMessage) -> None:
        match message:
            case said.Join():
                self._on_join(rank, message)
            case said.Restored() if rank.state in (State.IN_ROUND, State.ABORTING):
                rank.is_restored = True
                rank.version = None if rank.is_sharded else message.version
                self._failed_loads.clear()
            case said.Locate() if self._part:
                self._part.shard_requests.add(rank.process, message)
                self._part.shard_requests.answer_from(
                    [*self._order.parts, *self._world.snapshots.held]
                )
            case said.Resharded():
                rank.is_sharded = message.is_sharded
                rank.version = None
            case said.RollBack(step):
                self._owner.ledger.mismatch_step = max(self._owner.ledger.mismatch_step, step)
                self._rolled_back = self._status.round, self._status.round_generation
                self._world.snapshots.roll_back()
            case said.LoadFailed():
                self._note_failed_load()
            case said.Left():
                rank.has_left = True
                self._note_group_error(rank, message.error)
            case said.Aborted() if self._part and message.round == self._part.round.number:
                rank.has_acknowledged = True
            case said.Raised():
                self._on_error(rank, message)
            case said.Frozen() if rank.state is State.FREEZING:
                rank.version = message.version
                rank.enter(State.FROZEN)
                self._status.handed_over |= message.version is not None
            case said.HandedOver():
                rank.note_written()
            case said.Finished(has_diverged=True):
                self._owner.hear(Outcome(phase="Failed", reason=DIVERGED, message=message.message))
            case said.Finished():
                outcome = Outcome(phase="Succeeded", reason="Completed", message=message.message)
                self._owner.hear(outcome)

    def _on_join(self, rank: Rank, join: said.Join) -> None:
        rank.number = join.rank if rank.number is None else rank.number
        joined = [one for one in self.ranks if one.has_joined]
        earlier = [one for one in joined if one.number == rank.number]
        if join.is_automatic and (earlier or any(one.has_succeeded for one in joined)):
            rank.process.send(said.Command("stop"))
            return
        rank.has_joined = True
        rank.is_sharded = join.is_sharded
        rank.is_automatic = join.is_automatic
        if self._part and self._part.script:
            if earlier:
                reason, message = BAD_INPUT, _SECOND_SCRIPT
                if earlier[0].is_automatic:
                    reason, message = UNPROTECTED, _ASKS_LATER
                self._fail(rank, FailureCause(None, reason, None, message))
                self._part.has_failed = True
            elif rank.state is State.IN_ROUND:
                self._part.send_start(rank)
        elif self._part and rank.is_in_round:
            self._part.note_join(rank, join)
        elif rank.state is State.BUILDING:
            rank.become_ready(join)

    def _on_error(self, rank: Rank, error: said.Raised) -> None:
        if error.is_blameless:
            self._note_group_error(rank, error.message)
        else:
            self._fail(rank, failures.of_error(rank, error), error.unprinted)

    def _note_group_error(self, rank: Rank, message: str | None) -> None:
        if message and (rank.suspected_hang or not self._status.error):
            error = GroupError(rank=rank.number, message=message, hang=rank.suspected_hang)
            self._status.error = error

    def _on_exiting(self, rank: Rank, exiting: said.Exiting) -> None:
        """A shell may go on after one of its commands has failed, unless that one held a state."""
        rank.exiting = exiting
        if rank.state is State.EXITING:
            rank.process.send(said.Command("stop"))
            return
        counts = rank.local_rank is not None or rank.has_joined
        if exiting.error and counts:
            rank.is_excused = True
            rank.has_left = rank.is_in_round
            self._on_error(rank, exiting.error)
        if not self._job.is_script:
            rank.stop()  # a recipe's rank exits only if it has nothing to hand over
        elif not rank.has_joined and not (exiting.error and counts):
            rank.stop(None)
        elif rank.state is State.IN_ROUND:
            rank.freeze()

    def disconnected(self, process: Process) -> None:
        if rank := self._rank_of(process):
            rank.has_hung_up = True
            if rank.local_rank is None:
                rank.note_exit(None)
                # A loader may start new helpers in every epoch.
                if not (training_ranks([rank]) or rank.beat.has_updated or rank.is_excused):
                    self.ranks.remove(rank)
            self.advance()

    def got_stack(self, process: Process, stack: str) -> None:
        if (rank := self._rank_of(process)) is None or rank.state is not State.HUNG:
            return
        self._fail(rank, FailureCause(rank.number, "Hang", None, f"{stack}\n{rank.hang}"))
        if rank.has_joined or self._job.is_script:
            rank.freeze(keeps_state=way_after(self._job, planned=False) != "checkpoint")
        else:
            rank.kill()
        self.advance()

    def exited(self, process: Process, exit: Exit) -> None:
        if (rank := self._rank_of(process)) is None:
            return
        is_failure = bool(exit.code) or not self._job.is_script
        if is_failure and not (rank.is_excused or self._stop):
            self._judge(rank, exit)
        if is_failure and self._part and rank.is_in_round:
            self._part.has_failed = True
        if exit.is_by_signal and not rank.is_excused and rank.beat.activity == Activity.RESTORING:
            self._note_failed_load()
        self._note_steps()
        rank.note_exit(exit.code)
        self._status.join_number += not self._part
        self.advance()

    def _judge(self, rank: Rank, exit: Exit) -> None:
        if exit.is_by_signal or not self._job.is_script:
            self._fail(rank, failures.of_exit(rank, exit))
            return
        ranks = training_ranks(self.ranks)
        if rank in ranks:
            cause: FailureCause | None = failures.of_exit(rank, exit)
        else:
            cause = failures.of_launcher_exit(rank, exit, ranks)
        if cause:
            self._plain_exits.append((cause, self._clock()))

    def _judge_plain_exits(self, part: Participation) -> None:
        """Such an exit can be a victim's, so it counts only if no worker turns out to be gone."""
        if self._plain_exits and self._clock() - self._plain_exits[0][1] >= _SETTLE_SECONDS:
            exits, self._plain_exits = self._plain_exits, []
            for cause, _ in exits if part.order.all_present and not part.is_planned else ():
                self._fail(None, cause)

    def _note_failed_load(self) -> None:
        """Gives up a snapshot if loading it may be what ends the process."""
        self._failed_loads.add(self._status.join_number)
        if len(self._failed_loads) >= _SNAPSHOT_TRIES:
            self._failed_loads.clear()
            self._world.snapshots.drop(lambda _: True)

    def _fail(self, rank: Rank | None, cause: FailureCause, unprinted: str = "") -> None:
        self._note_steps()
        step = max(self._status.step, self._owner.step)
        is_script = self._job.is_script
        has_got_further = step > self._furthest_failure
        if has_got_further if is_script else (rank and rank.has_joined):
            self.failures.note_progress()
        self._furthest_failure = max(step, self._furthest_failure)
        is_in_round = self._part and (rank is None or rank.is_in_round)
        failure = self.failures.add(
            cause,
            None if is_script or not rank else rank.local_rank,
            self._status.round if is_in_round else self._owner.ledger.round,
            step if is_script or not rank else rank.beat.step,
            has_trained=any(one.beat.has_updated for one in self.ranks),
        )
        # A script has printed its own traceback, unless every rank was about to print the same.
        if not is_script or unprinted or cause.reason in ("Hang", "Killed"):
            self.failures.log_once(unprinted or cause.message)
        self._start_at = self._clock() + self.failures.back_off_seconds
        if failure.accuses_node and (not has_got_further or not failure.is_repeat):
            self.await_move()
        self.is_warm = True  # or nobody would ever ask about the failure
        self._owner.changed()

    def await_move(self) -> None:
        """Starts no rank for a while, unless the job cannot try another machine anyway."""
        self._awaits_move_until = self._clock() + _MOVE_SECONDS
        self.is_warm = True

    @property
    def _awaits_move(self) -> bool:
        return self._clock() < self._awaits_move_until and self._owner.may_move

    @property
    def _may_start(self) -> bool:
        return self._clock() >= self._start_at and not self._awaits_move

    # From the clock.

    def tick(self) -> None:
        """Call it a few times a second."""
        part = self._part
        if part and part.script:
            part.script.judge_protection(self.ranks)
        progress = part.job_progress() if part else hangs.JobProgress()
        working = training_ranks(self.ranks) if self._job.is_script else self.ranks
        for rank in [one for one in self.ranks if one.is_alive]:
            if rank.local_rank is None and rank not in working:
                continue
            rank.look()
            if rank.state is State.EXITING:
                rank.check_exit(is_patient=self._stop is not None)
                continue
            vitals = rank.vitals(progress)
            if rank.exiting or (self._job.is_script and rank not in working):
                vitals = vitals._replace(activity=Activity.IDLE)
            rank.check_progress(
                vitals,
                rank.beat.step or self._owner.step,
                self._owner.hang_timeout,
                may_abort=way_after(self._job, planned=False, is_sharded=rank.is_sharded)
                == "inPlace",
                on_gpu=self._job.uses_gpus,
            )
        self.advance()

    # What follows from any of those.

    def advance(self) -> None:
        if part := self._part:
            part.advance()
        self._hand_over()
        if part:
            self._judge_plain_exits(part)
            if not self._plain_exits and part.is_done():
                part.leave()
                self._leave_round()
                self._hand_over()
        if self._stop:
            self._advance_stop(self._stop)
        elif not self._job.is_script:
            self._start_missing_ranks()
        if ended := self._owner.ledger.auto_resume_ended:
            self._world.snapshots.drop(lambda one: one.version.round <= ended)
        if self._order.is_restored and self._order.origin != self._rolled_back:
            self._drop_stale_state(self._order)
        self._prefetch()
        self.is_warm |= self._is_ready
        if (news := self._news()) != self._told:
            self._told = news
            self._owner.changed()

    def _hand_over(self) -> None:
        part = self._part
        wanted = self._order.write
        if self._stop and self._stop.saves and self._is_unsaved(version := self._version):
            wanted = version
        has_ended = any(rank.has_joined and rank.has_succeeded for rank in self.ranks)
        is_planned = part is None or part.is_planned or has_ended or self._stop is not None
        stored = self._world.run_folder.stored_frozen
        for_storage = is_planned and self._job.durable and self._is_writer
        self._is_handed_over = self._handover.advance(
            self.ranks, wanted, stored if for_storage else None, is_planned=is_planned
        )
        if not self._is_handed_over:
            return
        if part:
            part.end_frozen_ranks()
        for rank in self.ranks:
            if rank.state is State.FROZEN and not rank.is_in_round:
                rank.kill()

    def _leave_round(self) -> None:
        self._note_steps()
        self._part = None
        self._status.join_number += 1
        if self._job.is_script:
            self.ranks.clear()
            if not self._stop:
                self._world.processes.warm_up(self._status.index or 0, self._status.round_size)

    def _start_missing_ranks(self) -> None:
        """After a failed build it also waits until that is counted, so the budget bounds tries."""
        missing = set(range(self._job.processes))
        missing -= {rank.local_rank for rank in self.ranks if rank.is_alive}
        has_failed_build = any(not (one.is_alive or one.has_joined) for one in self.ranks)
        if not self._may_start or (has_failed_build and self.failures.uncounted):
            return
        self.ranks[:] = [rank for rank in self.ranks if rank.is_alive]
        for local_rank in sorted(missing):
            index = self._id[0] if self._status.index is None else self._status.index
            number = index * self._job.processes + local_rank
            process = self._world.processes.start(local_rank, None)
            self.ranks.append(Rank(process, local_rank, number, self._clock))
        self.ranks.sort(key=lambda rank: rank.local_rank or 0)

    def _prefetch(self) -> None:
        """Not after a failed build, whose cause may have been the memory that the state took."""
        if (snapshot := self._order.fetch) is None:
            return
        if is_read_at_source(self._job, snapshot, self._world.snapshots.endpoint):
            return
        if self._is_ready and not self._job.is_script and len(self.ranks) == 1:
            return  # there is no build to overlap, and the rank is spared a copy
        if self._clock() >= self._fetch_at and (self._is_ready or self.failures.in_a_row <= 1):
            self._fetch_at = self._clock() + _REFETCH_SECONDS
            self._world.snapshots.fetch(snapshot)

    @property
    def _is_writer(self) -> bool:
        return self._status.last_wrote[0] == self._status.round > 0

    def _is_unsaved(self, version: StateVersion | None) -> bool:
        storage = self._world.run_folder.status
        known = max(
            storage.begun_step if storage else 0, self._owner.summary.report.saved_step or 0
        )
        return self._is_writer and version is not None and version.step > known

    def _advance_stop(self, stop: _Stop) -> None:
        if self._part or not self._is_handed_over or stop.closing:
            return
        for rank in self.ranks:
            if rank.state is State.READY:
                rank.stop()
            elif rank.state is State.BUILDING:
                rank.kill()
        if any(rank.is_alive for rank in self.ranks):
            return
        folder, held = self._world.run_folder, self._handover.replicated
        if stop.saves and held and self._is_unsaved(held.version):
            folder.save([held], *self._status.last_wrote)
        outcome = self._owner.summary.outcome
        has_failed = outcome is not None and outcome.phase == "Failed"
        stop.closing = folder.close(is_last_copy=stop.saves, has_failed=has_failed)
        stop.closing.add_done_callback(lambda _: self._owner.changed())

    # To the leader.

    @property
    def is_stopped(self) -> bool:
        return bool(self._stop and self._stop.closing and self._stop.closing.done())

    @property
    def _is_ready(self) -> bool:
        if self._part or self._stop:
            return False
        if self._job.is_script:
            # A worker that is not warm would hold up the others, who could train without it.
            return self._world.processes.is_warm and self._may_start
        ready = [rank for rank in self.ranks if rank.state is State.READY]
        return len(ready) == self._job.processes and not self._awaits_move

    @property
    def _version(self) -> StateVersion | None:
        return max((r.version for r in self.ranks if r.version and not r.is_sharded), default=None)

    @property
    def _training_ranks(self) -> list[Rank]:
        if self._job.is_script:
            return training_ranks(self.ranks)
        return [rank for rank in self.ranks if rank.is_in_round]

    def _note_steps(self) -> None:
        for rank in self.ranks if self._part else ():
            self._status.step = max(self._status.step, rank.beat.step)
            self._step_at = max(self._step_at, rank.beat.step_at)

    def _news(self) -> dict[str, object]:
        """The part of the status that the leader has to hear of at once."""
        part, version = self._part, self._version
        joined = [rank for rank in self.ranks if rank.has_joined and rank.is_in_round]
        idle = MemberState.READY if self._is_ready else MemberState.BUILDING
        have_it = [rank for rank in self.ranks if version and rank.version == version]
        return {
            "state": MemberState.IN_ROUND if part else idle,
            "join_number": self._status.join_number,
            "version": version,
            "is_uniform": len(have_it) == self._job.processes,
            "is_restored": bool(part and joined) and all(rank.is_restored for rank in joined),
            "has_left": part is not None and (part.has_left or part.is_over),
            "is_safe": part is not None and part.is_safe(is_handed_over=self._is_handed_over),
            "unprotected": part.script.unprotected if part and part.script else None,
            "finished": part.script.finished if part and part.script else None,
            "wanted_shards": part.shard_requests.wanted if part else [],
            # Second copies come and go at every step, and matter only once the round is over.
            "snapshots": [] if part and not part.is_over else self._world.snapshots.held,
        }

    def _seconds_waiting(self, activity: Activity) -> list[float]:
        progress = self._part.job_progress() if self._part else hangs.JobProgress()
        ranks = self._training_ranks or self.ranks
        seen = [rank.vitals(progress) for rank in ranks if rank.is_alive and not rank.exiting]
        return [one.silent_seconds if one.activity == activity else 0 for one in seen]

    def status(self) -> MemberStatus:
        self._note_steps()
        now, part = self._clock(), self._part
        waiting = min(self._seconds_waiting(Activity.WAITING_FOR_PEERS), default=0) if part else 0
        done_at = part.script.finished_at if part and part.script else None
        held = self._world.snapshots.held
        running = self._world.snapshots.round
        copies = [one for one in held if one.shards and one.version.origin == running]
        stuck = (now - (rank.beat.stuck_since or now) for rank in self._training_ranks)
        current = {
            "seconds_stuck": min(stuck, default=0),
            "endpoint": self._world.snapshots.endpoint,
            "snapshots": [one for one in held if one not in copies],
            "copied_shards": list(dict.fromkeys(one.shard for one in copies)),
            "shards": copies[0].shards if copies else 0,
            "storage": self._world.run_folder.status,
            "seconds_since_step": now - self._step_at if self._step_at else None,
            "seconds_waiting": now - done_at if done_at else waiting,
            "seconds_waiting_for_storage": max(
                self._seconds_waiting(Activity.WAITING_FOR_STORAGE), default=0
            ),
            "work_seconds": self.work_seconds,
        }
        return self._status.model_copy(update=self._news() | current)

    @property
    def work_seconds(self) -> dict[int, float]:
        ranks = list(self._training_ranks)
        return {rank.number: rank.beat.work_seconds for rank in ranks if rank.number is not None}
