"""Simulated training processes, of a recipe or a script. They act as `lockstep.recovery` does."""

import itertools
from typing import NamedTuple

from lockstep.agent.failures import Exit
from lockstep.protocol import rank_messages as said
from lockstep.protocol.heartbeat import Activity, Heartbeat
from lockstep.protocol.snapshots import Snapshot, StateVersion
from tests.simulation.network import Pipe

GARBAGE = -1
_ids = itertools.count()


class Weights(NamedTuple):
    """Of a sharded state, each shard has those of the whole."""

    step: int = 0
    bits: int = 0

    def next(self, ranks):
        bits = GARBAGE if self.bits == GARBAGE else abs(hash((self.bits, ranks)))
        return Weights(self.step + 1, bits)


class Rank:
    def __init__(self, pod, local_rank):
        self.pod, self.local_rank, self.world = pod, local_rank, pod.world
        self.is_script, self.is_sharded = self.world.job.is_script, self.world.is_sharded
        self.time, self.heartbeat = self.world.time, Heartbeat()
        self.inbox, self.outbox = Pipe(self.time), Pipe(self.time)
        self.weights, self.origin, self.group, self.start = Weights(), None, None, None
        self.is_alive, self.is_copied, self.slot = True, False, 0
        self.aborted = self.paused = self.unblocked = self.frozen = self.exiting = False
        self.has_left = self.is_stuck = self.hangs = self.cannot_hand_over = False
        self.beat(Activity.BUILDING)
        self.time.after(self.world.random.uniform(0.05, 1), self._built)

    @property
    def version(self):
        """What it could give to others."""
        return self.origin and StateVersion(self.weights.step, False, *self.origin)

    @property
    def is_working(self):
        halted = self.aborted or self.frozen or self.has_left or self.hangs
        return self.is_alive and self.group is not None and not halted

    @property
    def is_writer(self):
        return self.start.rank == self.start.writer

    def beat(self, activity):
        if not self.hangs:
            self.heartbeat.activity, self.heartbeat.beat_at = activity, self.time.now

    def _to_agent(self, action, *arguments):
        self.outbox.put(lambda: self.pod.is_alive and action(*arguments))

    def tell(self, message):
        if self.is_alive:
            self._to_agent(self.pod.worker.supervisor.hear, self, message)

    def _built(self):
        self.beat(Activity.IDLE)
        self.tell(said.Join(is_sharded=self.is_sharded))

    # As the supervisor's `Process`.

    def send(self, message):
        self.inbox.put(self._receive, message)

    def kill(self):
        with self.world.losing_nothing(self.pod):
            self.end(137)

    terminate = kill

    def is_stopped(self):
        return False

    def request_stack(self):
        self._to_agent(self.pod.worker.supervisor.got_stack, self, "")

    def end(self, code):
        if self.is_alive:
            self.is_alive = False
            if self.group and code:
                self.group.broken()
            self._to_agent(self.pod.worker.supervisor.exited, self, Exit(code))

    def _receive(self, message):
        if not self.is_alive:
            return
        self.heartbeat.heard_at = self.time.now
        if isinstance(message, said.Start):
            self.aborted = self.paused = self.unblocked = self.has_left = False
            self.start, self.group = message, self.world.group_of(message)
            self.beat(Activity.WAITING_FOR_PEERS)
            self.group.add(self)
        elif isinstance(message, said.WriteSnapshot):
            self.time.after(self.time.delay(), self._hand_over, message)
        elif isinstance(message, said.Reply):
            self._parts[message.snapshot.shard] = message.snapshot
            self._locate_next()
        elif message.verb == "pause":
            self.paused = True
        else:
            self._obey(message.verb)

    def _obey(self, verb):
        self._abort()
        if verb == "discard" or (verb == "freeze" and not self.cannot_hand_over):
            self.frozen = True
            self.tell(said.Frozen(self.version if verb == "freeze" else None))
        elif verb == "unblock" and self.group and not self.is_stuck:
            self.unblocked = True
            self.group.abort_communicator()
            self.time.after(self.time.delay(), self.leave)
        elif verb == "stop":
            with self.world.losing_nothing(self.pod):
                self.end(int(bool(self.exiting and self.exiting.error)))

    def _abort(self):
        if self.group and not (self.aborted or self.is_script):
            self.aborted = True
            self.tell(said.Aborted(self.start.number))

    # Snapshots.

    def _pieces(self, *, with_common, slot=None):
        shards = self.start.size * self.is_sharded
        return [
            Snapshot(
                str(next(_ids) if slot is None else (self.origin, self.start.rank, shard, slot)),
                self.version,
                1,
                shard,
                shards,
            )
            for shard in [None] * with_common + [self.start.rank] * self.is_sharded
        ]

    def _hand_over(self, request):
        if self.is_alive and not self.cannot_hand_over:
            for piece in self._pieces(with_common=request.with_common) if self.version else ():
                self._to_agent(self.pod.cache.add, piece, self.weights)
            self.tell(said.HandedOver())

    def copy(self, holder, then=lambda: None):
        """The second copy, in the slot that does not have the last one."""
        self.is_copied, self.slot, weights = False, 1 - self.slot, self.weights
        pieces = self._pieces(with_common=not self.local_rank, slot=self.slot)

        def write():
            if self.is_alive:
                for piece in pieces:
                    self._to_agent(self.pod.cache.add, piece, weights)
                self._to_agent(send)

        def send():
            if holder is None:
                sent(True)
            elif pieces[-1].id in self.pod.cache.entries:
                self.pod.cache.replicate(pieces[-1].id, holder, sent)

        def sent(has_arrived):
            if has_arrived:
                self.is_copied = True
                then()
            elif self.is_working:
                self.time.after(0.3, send)

        self._to_agent(self.pod.cache.drop, lambda one: one.id in {p.id for p in pieces})
        self.time.after(self.time.delay(), write)

    # A round.

    def load(self, then):
        """Through its own agent, unless it is new and alone there. It asks for every shard."""
        start, state = self.start, self.start.state

        def read(own):
            found = [own and self.pod.cache.read(one) for one in (own, *self._parts.values())]
            if not self.is_working or self.start is not start:
                return
            if not all(found):
                self.leave()
                return
            assert len(set(found)) == 1, "the shards are of different states"
            self.origin = None
            then(found[0])

        def fetch():
            if self.version is None and len(self.pod.worker.supervisor.ranks) == 1:
                self.time.after(self.time.delay(), lambda: read(state))
            else:
                self.pod.cache.fetch(state).add_done_callback(lambda pull: read(pull.result()))

        if self.version == state.version:
            then(self.weights)
            return
        self._parts, self._on_located = {}, fetch
        self._locate_next()

    def _locate_next(self):
        if len(self._parts) < self.start.state.shards:
            self.tell(said.Locate(len(self._parts)))
        else:
            self._on_located()

    def begin(self, weights, holder):
        self.weights, self.heartbeat.step, self.first_step = weights, weights.step, weights.step
        if self.is_writer:
            self._to_agent(self.pod.folder.begin, self.start, weights.step)
        self._report()
        if self.is_sharded or not self.is_script:
            self._protect(holder)

    def _protect(self, holder=None):
        self.origin = self.start.number, self.start.generation
        restored = said.Restored(self.version)
        if self.world.has_second_copy:
            self.copy(holder, lambda: self.tell(restored))
        else:
            self.tell(restored)

    def commit(self, weights):
        self.weights, self.heartbeat.step = weights, weights.step
        self.heartbeat.step_at = self.time.now
        self.heartbeat.beats += self.is_script
        self.beat(Activity.WAITING_FOR_PEERS)
        if not self.origin:
            self._protect()
        self._report()
        if weights.step % 10 == 0 and self.world.job.durable:
            for piece in self._pieces(with_common=self.is_writer):
                term = 1, self.start.generation, self.start.number
                self._to_agent(self.pod.folder.upload, piece, weights, term)

    def _report(self):
        if self.is_script:
            self.tell(said.Reported(first_step=self.first_step))
        elif self.is_writer:
            metrics = {"round": self.start.number, "first_step": self.first_step}
            self.tell(said.Measured(metrics | {"progress": {"step": self.weights.step}}))

    def finish(self):
        self.beat(Activity.IDLE)
        is_written = self.is_writer and self.world.storage.write_result(self)
        if self.is_script:
            self._exit(None)
        elif is_written:
            self.tell(said.Finished("done"))

    def _exit(self, error):
        self.has_left, self.exiting = True, said.Exiting(error)
        self.tell(self.exiting)

    def error_text(self):
        """Each is new, since the same error twice before the first step ends a job."""
        return f"planned fault {len(self.world.faults)}"

    def raise_error(self):
        error = said.Raised("Exception", self.error_text())
        if self.is_working and self.is_script:
            self._exit(error)
        elif self.is_working:
            self.tell(error)
            self.leave()

    def leave(self, *, is_orderly=False):
        """A script exits or waits to be killed. A recipe on NCCL waits until it may abort."""
        if not (self.is_alive and self.group) or self.is_stuck or self.hangs:
            return
        if self.is_script:
            if is_orderly:
                self.has_left = True
                self.tell(said.Left())
            elif not self.has_left:
                self._exit(said.Raised("Exception", "a peer is gone", is_blameless=True))
            return
        if not self.has_left:
            self.has_left, self.is_orderly = True, is_orderly or self.paused
            self.tell(said.Left())
            self._abort()
            self.beat(Activity.WAITING_FOR_PEERS)
            if not is_orderly:
                self.group.broken()
        if self.unblocked or not self.world.job.uses_gpus:
            self.group = None
            self.beat(Activity.IDLE)
            kept = None if self.is_sharded else self.version
            self.tell(said.Join(kept, self.is_orderly, is_sharded=self.is_sharded))
