"""The one object that a training loop holds in order to survive faults.

    recovery.track(state)                 once: the agent can now ask for that state
    recovery.enter(peers)                 in each round
    recovery.restore()
    recovery.begin()
    recovery.note_first_step()            after the round's first commit
    ...                                   after each commit:
    recovery.vote()                           takes the second copy of a sharded state
    recovery.check_and_keep()                 if that is due
    recovery.save()                           the same

The loop never chooses how to recover. Its agent may let it abort its process group and enter
another round, if it can. Otherwise another thread hands the state over, and a new process begins.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lockstep.errors import CannotLoad
from lockstep.notices import warn
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.rank_messages import BeginRun, NeedsRoom, Resharded, Restored
from lockstep.protocol.snapshots import StateVersion
from lockstep.recovery.checked_copy import CheckedCopy
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.recovery.context import Peers, RoundContext, Tracked
from lockstep.recovery.handover import LINEAGE, Handover, Offer
from lockstep.recovery.link import Link
from lockstep.recovery.outputs import Outputs
from lockstep.recovery.replicas import ReplicaCheck
from lockstep.recovery.restore import Restorer
from lockstep.recovery.second_copy import SecondCopy
from lockstep.recovery.snapshots import Copy, SnapshotWriter
from lockstep.state import fingerprint
from lockstep.state.snapshot import Tree

# Steps that are shorter than half of this are not all copied, since a copy has a fixed cost.
_COPY_SECONDS = 0.2
# A checkpoint that is due within this time is prepared, and the ranks vote at least twice in it.
_SOON_SECONDS = 20
# How many copies of its state a worker can hold at once. With no second copy: a checkpoint, a
# hand-over and the checked state. With one, also two slots for each of its own ranks, and two for
# another worker's.
_MAX_COPIES = {False: 3, True: 7}
_UNPROTECTED = "with no second copy and no spec.storage, training starts over after any fault"


class Options(NamedTuple):
    """The user's choices."""

    checkpoint_every_seconds: float
    check_replicas_every_steps: int
    second_copy: bool


class Vote(NamedTuple):
    """What all ranks have agreed to do before their next step."""

    save: bool = False
    pause: bool = False


class Recovery:
    """Restores a loop's state, and keeps it safe. All ranks call its methods at the same points."""

    round: RoundContext
    replicas: ReplicaCheck
    outputs: Outputs | None
    """On the one rank that writes the run's folder."""

    def __init__(self, link: Link, options: Options) -> None:
        self.link = link
        self._options = options
        self._second_copy: SecondCopy | None = None
        self._checked_copy = CheckedCopy()
        self._copy_error: Exception | None = None
        self._is_known_as_sharded = False
        fingerprint.on_progress = link.heartbeat.note_copy

    def track(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._handover = Handover(self.link, tracked)

    def continue_with(self, tracked: Tracked, options: Options) -> None:
        """Within a round: another state, committed already, takes the place of the first."""
        with self.resharding():
            self._tracked = tracked
            self._options = options
            self._handover.switch_to(tracked)
            self._check_replicas("")
        self._restorer.compare_frozen(tracked.frozen, has_state=True)

    @contextlib.contextmanager
    def resharding(self) -> Iterator[None]:
        """Within a round, around a change of how the state is spread over the ranks."""
        self.wait_for_copies()
        with self._tracked.registry.backing_up():  # which a frozen process never gets
            was_offered = self._handover.withdraw_offer()
            yield
        self._make_writer()
        self._checkpointer.continue_with(self._writer, self._options.checkpoint_every_seconds)
        self._plan_second_copy()
        if was_offered:
            self._offer_state()

    # The start of a round.

    def enter(self, peers: Peers) -> None:
        self.round = RoundContext(self.link, peers)
        self.outputs = Outputs(self.round) if self.round.is_writer else None
        self._restorer = Restorer(self.round)

    def peek(self) -> Tree | None:
        """The state that `restore` will load, without its tensors. It needs no `track` yet."""
        return self._restorer.outline()

    def peek_at(self, name: str) -> Any:
        """One item of that state, with its tensors."""
        return self._restorer.read_item(name)

    def restore(self, *, is_committed: bool) -> Tree | None:
        """Returns what it has loaded: nothing at the start of a run, or if this rank had the state.

        `is_committed` says that the state could be handed over as it is, before its next commit.
        """
        round, tracked = self.round, self._tracked
        self._make_writer()
        held, given = self._handover.note_busy(), round.start.state
        if round.start.resumes or (given and given.version != held):
            loaded = self._load(has_older_state=held is not None)
            lineage = loaded.get(LINEAGE, "") if loaded and given else ""
            has_state = bool(loaded) or not given
        else:
            loaded, lineage, has_state = None, self.replicas.lineage, True
        self._check_replicas(lineage)
        self._is_from_checkpoint = round.start.resumes and loaded is not None
        if tracked.frozen and is_committed and has_state and not round.start.resumes:
            self._offer_state()  # the other ranks may turn out to need it
        if tracked.frozen or self._is_sharded:
            self._restorer.compare_frozen(tracked.frozen, has_state=has_state)
        if not has_state:
            raise CannotLoad("the state that was handed over lacks frozen weights")
        return loaded

    def restore_again(self) -> None:
        """For a state that has been changed since `restore`. Call it before `protect`."""
        with self.link.heartbeat.during(Activity.RESTORING):
            self._restorer.again(self._tracked)

    def _make_writer(self) -> None:
        round, tracked = self.round, self._tracked
        shard = tracked.registry.shard_of(round.place).rank
        self._shards = round.peers.gather(shard) if self._is_sharded else [0] * round.place.ranks
        self._writer = SnapshotWriter(tracked, self.link, round.place, self._shards)
        if self._is_sharded != self._is_known_as_sharded:
            self._is_known_as_sharded = self._is_sharded
            self.link.send(Resharded(self._is_sharded))

    def _check_replicas(self, lineage: str) -> None:
        tracked, every = self._tracked, self._options.check_replicas_every_steps
        self.replicas = ReplicaCheck(
            tracked.registry, tracked.position, self.round.peers, self.link.send, every, lineage
        )

    def _load(self, *, has_older_state: bool) -> Tree | None:
        self._restorer.locate(has_older_state=has_older_state)
        self._handover.withdraw_offer()  # only now that this worker has a further state
        with self.link.heartbeat.during(Activity.RESTORING):
            if self.round.start.state:
                return self._restorer.from_snapshots(self._tracked)
            return self._restorer.from_checkpoint(self._tracked)

    @property
    def _is_sharded(self) -> bool:
        return not self._tracked.registry.is_replicated

    def begin(self, *, is_finished: bool = False, best_step: int | None = None) -> None:
        """Once all ranks have the round's state, whether restored or new."""
        round, start = self.round, self.round.start
        step = self.link.heartbeat.step = self._tracked.position.step
        saved_step = step if start.resumes or start.saved_step == step else -1
        seconds = self._options.checkpoint_every_seconds
        self._checkpointer = Checkpointer(round, self._writer, seconds, saved_step)
        if round.is_writer:
            self.link.send(
                BeginRun(
                    start.number,
                    start.generation,
                    step,
                    round.place.ranks,
                    self._is_from_checkpoint,
                    is_finished,
                    best_step,
                )
            )
        self._next_vote = step + 1
        self._last_vote = step, time.monotonic()
        self._plan_second_copy()

    def _plan_second_copy(self) -> None:
        if not (self._is_sharded and self._options.second_copy):
            self._second_copy = None
            if self._is_sharded and not self._checkpointer.can_save:
                warn(_UNPROTECTED)
        elif self._second_copy:
            self._second_copy.redirect(self._writer, self._shards)
        else:
            self._second_copy = SecondCopy(self.round, self._writer, self._shards)

    def protect(self) -> None:
        """From now on this rank can give its state to others, so their snapshots may go."""
        self._offer_state()
        restored = Restored(self.round.version(self._tracked.position.step, 0))
        if copy := self._second_copy:
            copy.on_complete(lambda: self.link.send(restored))
            self._copy(copy, keeps_last=False)
            self.wait_for_copies()
        else:
            self.link.send(restored)

    def _offer_state(self) -> None:
        self._handover.make_offer(self._offer())

    def _offer(self) -> Offer:
        replicas = self.replicas
        origin = self.round.start.number, self.round.start.generation
        return Offer(origin, self._writer, lambda: replicas.lineage)

    # Between two steps.

    def note_first_step(self) -> None:
        """Lets the agent check its room, now that the state has its size and training its peak."""
        round, writer = self.round, self._writer
        common, own = writer.pieces(self._tracked.registry.export_committed())
        self._checkpointer.note_sizes(common, own)
        if round.is_first_in_worker:
            ranks = [one.agent for one in round.locations].count(round.start.endpoint)
            shards = ranks * writer.nbytes(own) if own else 0
            # Otherwise what a rank reads becomes its state, or takes the place of its gradients.
            is_copied = round.peers.device.type == "cuda" or self._tracked.registry.is_opaque
            copies = _MAX_COPIES[self.has_second_copy]
            self.link.send(NeedsRoom(writer.nbytes(common) + shards, copies, shards * is_copied))

    def check_and_keep(self) -> None:
        """Compares the replicas, and keeps a copy to which a later mismatch can go back."""
        self.replicas.run()
        if any(self.round.peers.gather(self._checked_copy.is_resting)):
            return
        self.wait_for_copies()
        round, writer = self.round, self._writer
        state = self._tracked.registry.export_committed()
        version = round.version(*self._tracked.step_of(state))
        pieces = writer.pieces(state)
        self._beside_training(lambda: self._checked_copy.write(round, writer, pieces, version))

    def votes_after(self, step: int) -> bool:
        """Whether `vote` will then need all ranks."""
        return step >= self._next_vote

    @property
    def has_second_copy(self) -> bool:
        return self._second_copy is not None

    def vote(self, *, on_saves: bool = True) -> Vote:
        """Every few steps the ranks agree on a checkpoint, on a pause, and on the next copy.

        Call `save` next if they have agreed on that.
        """
        step, now = self._tracked.position.step, time.monotonic()
        if not self.votes_after(step):
            return Vote()
        last_step, last_time = self._last_vote
        steps = max(step - last_step, 1)
        due_in = min(
            self._checkpointer.seconds_until_due() if on_saves else math.inf,
            _SOON_SECONDS,
        )
        mine = (
            (now - last_time) / steps,
            due_in,
            self.round.peers.signals.paused,
            self._copy_state(),
        )
        paces, dues, pauses, copies = zip(*self.round.peers.gather(mine), strict=True)
        seconds = _COPY_SECONDS if self._is_sharded else min(dues) / 2
        self._next_vote = step + max(min(int(seconds / max(*paces, 1e-6)), 2 * steps), 1)
        self._last_vote = step, now
        if min(dues) < _SOON_SECONDS:
            self.expect_save()
        if not (saves := min(dues) <= 0):
            self._copy_if_complete(copies)
        return Vote(saves, pause=self._is_sharded and any(pauses))

    def _copy_state(self, *, waits: bool = False) -> str:
        if (copy := self._second_copy) is None:
            return "none"
        self.wait_for_copies()
        if copy.sent is None:
            return "unwritten"
        is_complete = copy.is_complete(waits=waits) and (waits or not copy.is_resting)
        return "complete" if is_complete else "sending"

    def _copy_if_complete(
        self, states: Sequence[str], checkpoint: Checkpointer | None = None
    ) -> None:
        """Training never waits for the network: while a copy is on its way, steps go uncopied."""
        copy = None if "sending" in states else self._second_copy
        self._copy(copy, checkpoint, keeps_last="unwritten" not in states)

    def is_save_overdue(self) -> bool:
        """For a loop that has a collective of its own to carry that wish."""
        if (due_in := self._checkpointer.seconds_until_due()) < _SOON_SECONDS:
            self.expect_save()
        return due_in <= 0

    def expect_save(self) -> None:
        self._checkpointer.prepare()

    def save(self) -> None:
        """Takes a checkpoint of this step. Compare the replicas first."""
        checkpointer, step = self._checkpointer, self._tracked.position.step
        if step <= checkpointer.saved_step or not checkpointer.can_save:
            return
        self.wait_for_copies()
        has_share = checkpointer.begin(step)
        self._next_vote = max(self._next_vote, step + 1)
        # The second copy must not stay behind a checkpoint, or a fault would go through storage.
        states = self.round.peers.gather(self._copy_state(waits=True)) if self._second_copy else []
        self._copy_if_complete(states, checkpointer if has_share else None)

    def save_and_wait(self) -> bool:
        """Until the checkpoint is in storage, before an error that ends the job. False if the job
        has no storage."""
        self.save()
        self.wait_for_copies()
        self.round.peers.barrier()
        if self.outputs and self._checkpointer.can_save:
            self.outputs.wait_until_written()
        self.round.peers.barrier()
        return self._checkpointer.can_save

    def _copy(
        self, copy: SecondCopy | None, checkpoint: Checkpointer | None = None, *, keeps_last: bool
    ) -> None:
        if not (copy or checkpoint):
            return
        state = self._tracked.registry.export_committed()
        version = self.round.version(*self._tracked.step_of(state))
        common, own = self._writer.pieces(
            state | ({LINEAGE: self.replicas.lineage} if copy else {})
        )
        if copy and not copy.begin(version, keeps_last=keeps_last):
            copy = None

        def write() -> list[Copy]:
            written = copy.write(common, own, version) if copy and own else []
            return written + (checkpoint.write(common, own, version) if checkpoint else [])

        def conclude(is_intact: bool) -> None:
            if is_intact and copy:
                copy.send()
            elif checkpoint and not is_intact:
                checkpoint.is_spoilt = True

        self._beside_training(write, conclude)

    def _beside_training(
        self, write: Callable[[], list[Copy]], conclude: Callable[[bool], None] = lambda _: None
    ) -> None:
        """Copies the state to host memory, beside the next forward and backward pass.

        The agent gets the copies, unless that pass has changed the state. `conclude` is told which.
        """
        registry = self._tracked.registry

        def run() -> None:
            try:
                written = write()
                is_intact = registry.is_intact()
                for message, file in written if is_intact else ():
                    self.link.send(message, file)
                conclude(is_intact)
            except OSError as error:
                warn(f"cannot copy the training state: {error.strerror or error}")
            except Exception as error:
                self._copy_error = error

        registry.hold_while(run)

    def wait_for_copies(self) -> None:
        """Until those in host memory are complete. Raises what has gone wrong with one."""
        self._tracked.registry.wait_for_readers()
        error, self._copy_error = self._copy_error, None
        if error:
            raise error

    # The end of a round, for a loop that can join another.

    def leave(self) -> StateVersion | None:
        """The state that this rank can offer to the next round. Call it while the group exists."""
        self._tracked.registry.wait_for_readers()
        return self._handover.note_idle()
