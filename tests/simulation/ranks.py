"""Simulated training processes. They follow the protocol of `lockstep.recovery`."""

from typing import NamedTuple

from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.messages import (
    Aborted,
    Finished,
    HandedOver,
    Join,
    Left,
    Metrics,
    Raised,
    Restored,
    Start,
    StateVersion,
    StorageStatus,
)
from lockstep_api.status import Progress
from tests.simulation.network import Pipe

STEP_SECONDS = 0.3
GARBAGE = -1


class Weights(NamedTuple):
    step: int = 0
    bits: int = 0

    def next(self, ranks):
        bits = GARBAGE if self.bits == GARBAGE else abs(hash((self.bits, ranks)))
        return Weights(self.step + 1, bits)


class Processes:
    """What a `RankSupervisor` is given: one process after another, and their shared memory."""

    def __init__(self, pod, index):
        self.pod, self.index, self.world = pod, index, pod.world
        self.heartbeat, self.current, self.snapshot = Heartbeat(), None, None

    @property
    def supervisor(self):
        return self.pod.worker.ranks[self.index]

    def start(self, *, from_snapshot):
        assert self.current is None, "a second process for one rank"
        self.current = Rank(self, self.snapshot if from_snapshot else None)
        self.heartbeat = self.current.heartbeat

    def send(self, message):
        if self.current:
            self.current.inbox.put(self.current.receive, message)

    def kill(self):
        if self.current:
            self.current.end(137, by_lockstep=True)

    def is_stopped(self):
        return False

    def request_stack(self):
        self.current.outbox.put(self.supervisor.got_stack, "")

    def drop_snapshot(self):
        self.snapshot = None

    def held(self):
        """The committed weights that could still be had from here."""
        if self.current and self.current.is_usable and self.current.version:
            return self.current.weights
        return self.snapshot and self.snapshot[1]


class Rank:
    def __init__(self, processes, snapshot):
        self.processes, self.pod, self.world = processes, processes.pod, processes.world
        self.time, self.heartbeat = self.world.time, Heartbeat()
        self.inbox, self.outbox = Pipe(self.time), Pipe(self.time)
        self.weights, self.version, self.group, self.term = Weights(), None, None, None
        self.is_alive, self.wrote_in, self.storage = True, 0, StorageStatus()
        self.aborted = self.paused = self.unblocked = self.frozen = self.exiting = False
        self.has_left = self.is_stuck = self.hangs = self.cannot_hand_over = False
        self.beat(Activity.BUILDING)
        self.time.after(self.world.random.uniform(0.05, 1), self._built, snapshot)

    @property
    def is_usable(self):
        return self.is_alive and not self.cannot_hand_over

    def beat(self, activity):
        if not self.hangs:
            self.heartbeat.activity, self.heartbeat.beat_at = activity, self.time.now

    def tell(self, message):
        if self.is_alive:
            self.outbox.put(self._deliver, self.processes.supervisor.hear, message)

    def _deliver(self, action, *arguments, **options):
        if self.pod.is_alive:
            action(*arguments, **options)

    def _built(self, snapshot):
        if snapshot:
            self.version, self.weights = snapshot
            self.heartbeat.step = self.weights.step
        self.beat(Activity.IDLE)
        self.tell(Join(version=self.version))

    def end(self, code, *, by_lockstep):
        if not self.is_alive:
            return
        held, self.is_alive = self.processes.held(), False
        if by_lockstep and held:
            self.world.check_spared(self.pod, held)
        elif held:
            self.world.destroyed.append((self.time.now, held.step))
        if self.group:
            self.group.broken()
        self.outbox.put(self._deliver, self._exited, code)

    def _exited(self, code):
        self.processes.current = None
        self.processes.supervisor.exited(code, out_of_memory=False, stack="")

    def receive(self, message):
        if not self.is_alive:
            return
        if isinstance(message, Start):
            self.aborted = self.paused = self.unblocked = self.has_left = False
            self.group = self.world.group_of(message.round)
            self.beat(Activity.WAITING_FOR_PEERS)
            self.group.add(message.rank, self)
        elif message.verb == "pause":
            self.paused = True
        else:
            self._obey(message.verb)

    def _obey(self, verb):
        self._abort()
        if verb in ("handOver", "saveAndHandOver"):
            self.frozen = True
            self.time.after(self.time.delay(), self._hand_over, verb == "saveAndHandOver")
        elif verb == "discard":
            self.frozen = True
            self.tell(HandedOver())
        elif verb == "unblock":
            self._unblock()
        elif verb in ("stop", "saveAndStop"):
            self.exiting = verb
            self._exit_if_idle()

    def _abort(self):
        if self.group and not self.aborted:
            self.aborted = True
            self.tell(Aborted(round=self.group.round.number))

    def _unblock(self):
        if self.group and not self.is_stuck:
            self.unblocked = True
            self.group.abort_communicator()
            self.time.after(self.time.delay(), self.leave)

    def _hand_over(self, finishes_writes):
        if not self.is_usable:
            return
        self.heartbeat.copied_at = self.time.now
        if finishes_writes and self.storage.busy:
            self.time.after(0.1, self._hand_over, True)
            return
        self.processes.snapshot = self.version and (self.version, self.weights)
        self.tell(HandedOver(version=self.version))

    def leave(self, *, orderly=False):
        """On NCCL it then waits until it may abort."""
        if not (self.is_alive and self.group) or self.is_stuck or self.hangs:
            return
        if not self.has_left:
            self.has_left, self.orderly = True, orderly or self.paused
            self.tell(Left())
            self._abort()
            self.beat(Activity.WAITING_FOR_PEERS)
            self.group.broken()
        if self.unblocked or not self.world.job.uses_gpus:
            self.group = None
            self.beat(Activity.IDLE)
            self.tell(Join(version=self.version, orderly=self.orderly))
            self._exit_if_idle()

    def raise_error(self):
        if self.is_working:
            self.tell(Raised(reason="Exception", message="a planned fault"))
            self.leave()

    def _exit_if_idle(self):
        if not self.exiting or self.group:
            return
        if self.exiting == "saveAndStop" and self.term and self.version:
            self.save()
        self.exiting = "stop"
        if self.storage.busy:
            self.time.after(0.1, self._exit_if_idle)
        else:
            self.end(0, by_lockstep=True)

    @property
    def is_working(self):
        halted = self.aborted or self.frozen or self.has_left or self.hangs
        return self.is_alive and self.group is not None and not halted

    def take_part_as(self, round, rank):
        if rank != round.writer or round.resume or self.wrote_in != round.follows:
            self.term = None
        self.wrote_in = round.number * (rank == round.writer)

    def restore(self, round, rank, weights):
        self.weights, self.heartbeat.step = weights, weights.step
        self.version = StateVersion(weights.step, False, round.number, round.generation)
        self.first_step = weights.step
        self.tell(Restored(version=self.version))
        if rank == round.writer and not self.term:
            self.term = self.world.storage.become_writer(self, round, weights.step)
            saved = weights.step * round.resume
            self._report_storage(begun_step=saved, saved_step=saved)
        if self.term and not round.transfer_only:
            self._report(round)

    def commit(self, round, weights):
        self.weights, self.version = weights, self.version._replace(step=weights.step)
        self.heartbeat.step, self.heartbeat.step_at = weights.step, self.time.now
        self.beat(Activity.WAITING_FOR_PEERS)
        if self.term:
            self._report(round)
            if weights.step % 10 == 0:
                self.save()

    def _report(self, round):
        progress = Progress(step=self.weights.step)
        self.tell(Metrics(round=round.number, first_step=self.first_step, progress=progress))

    def _report_storage(self, **fields):
        self.storage = self.storage.model_copy(update=fields)
        self.tell(self.storage)

    def save(self):
        if self.world.job.durable and self.weights.step > self.storage.begun_step:
            self._report_storage(begun_step=self.weights.step, busy=True)
            self.time.after(self.world.random.uniform(0, 1), self._saved, self.term, self.weights)

    def _saved(self, term, weights):
        if self.is_alive:
            self.world.storage.checkpoints.append((weights, term))
            saved = max(self.storage.saved_step, weights.step)
            self._report_storage(saved_step=saved, busy=saved < self.storage.begun_step)

    def finish(self):
        if self.term and self.world.storage.write_result(self):
            self.tell(Finished(message="done"))


class Group:
    """The collectives of one round. They go on only while all its ranks work and are connected."""

    def __init__(self, world, round):
        self.world, self.round, self.ranks, self._is_broken = world, round, {}, False

    def add(self, number, rank):
        assert number not in self.ranks, "two processes have one rank"
        self.ranks[number] = rank
        rank.take_part_as(self.round, number)
        if len(self.ranks) == self.round.size:
            self._when_connected(self._restore)

    def _members(self):
        return [rank for rank in self.ranks.values() if rank.group is self and rank.is_working]

    def _when_connected(self, action):
        pods = {rank.pod for rank in self.ranks.values()}
        healed_at = max(pod.cut_off_until for pod in pods) if len(pods) > 1 else 0
        if len(self._members()) < self.round.size:
            return
        if healed_at > self.world.time.now and not self.world.spares_collectives:
            self.world.time.after(healed_at - self.world.time.now, self._when_connected, action)
        else:
            action()

    def _on_each(self, action, then):
        """One after the other, so that a fault can find some done and others not."""
        left = set(self.ranks)

        def on(number, rank):
            if rank in self._members():
                action(number, rank)
                left.remove(number)
                if not left:
                    then()

        for number, rank in self.ranks.items():
            self.world.time.after(self.world.time.delay(), on, number, rank)

    def _restore(self):
        round, world = self.round, self.world
        weights = world.storage.newest() if round.resume else self.ranks[round.source].weights
        assert weights.bits != GARBAGE, "a round started from garbage"
        assert round.resume or self.ranks[round.source].version, "the source has no state"
        for number, rank in self.ranks.items():
            lacks = number in round.receivers or number == round.source
            assert lacks or rank.weights == weights, "the replicas differ"
        then = self._save_and_end if round.transfer_only else self._next_step
        self._on_each(lambda number, rank: rank.restore(round, number, weights), then)

    def _save_and_end(self):
        self.ranks[self.round.writer].save()
        self._end()

    def _end(self):
        self._on_each(lambda _, rank: rank.leave(orderly=True), lambda: None)

    def _next_step(self):
        self.world.time.after(STEP_SECONDS, self._when_connected, self._step)

    def _step(self):
        ranks = self.ranks.values()
        pause = any(rank.paused for rank in ranks)
        if self.ranks[0].weights.step >= self.world.steps:
            for rank in ranks:
                rank.beat(Activity.IDLE)
            self.ranks[self.round.writer].finish()
            self._end() if pause else self._next_step()
            return
        weights = self.ranks[0].weights.next(self.round.size)
        then = self._end if pause else self._next_step
        self._on_each(lambda _, rank: rank.commit(self.round, weights), then)

    def broken(self):
        """On gloo most ranks notice by themselves. On NCCL none does."""
        if not (self._is_broken or self.world.job.uses_gpus):
            self._is_broken = True
            for rank in self._members():
                if self.world.random.random() < 0.7:
                    self.world.time.after(self.world.time.delay(), self._fail, rank)

    def _fail(self, rank):
        if rank.group is self:
            rank.leave()

    def abort_communicator(self):
        """On NCCL that ends the others' collectives too, as if they had worked."""
        for rank in self._members() if self.world.job.uses_gpus else ():
            if rank.version and rank.version[2:] == (self.round.number, self.round.generation):
                rank.commit(self.round, Weights(rank.weights.step + 1, GARBAGE))
