"""What `lockstep.resume` and the integrations share: restore a training, and commit its steps.

Each commit, and each later point from which the script can go on, first gives every rank's own
state to all ranks. So the state of any survivor is the whole job's.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.errors import BadInput, InexactRecovery, is_from_peer
from lockstep.notices import warn
from lockstep.protocol.rank_messages import Left, Raised
from lockstep.recovery import device_check
from lockstep.recovery.context import Tracked
from lockstep.recovery.recovery import Recovery
from lockstep.script import (
    auto_resume,
    checks,
    folders,
    format2,
    own_state,
    peers,
    session,
    settings,
    trackers,
    trial,
    wrappers,
)
from lockstep.script.adapters import pipelining
from lockstep.script.distribution import Distribution
from lockstep.script.items import (
    FINISHED,
    FROZEN,
    LOCKSTEPS_OWN,
    POSITION,
    RANKS,
    RESUMED,
    Constant,
    Item,
    Model,
    Optimizer,
    Tree,
    is_optimizer_wrapper,
)
from lockstep.script.own_state import OwnState
from lockstep.script.places import Place, Places
from lockstep.script.position import COMMIT, START, Position
from lockstep.script.rank_states import RankStates, note_name, read_note
from lockstep.script.restart import Restart
from lockstep.script.trainings import Turn
from lockstep.script.updates import Updates
from lockstep.script.work_clock import WorkClock
from lockstep.script.wrapped_models import WrappedModels
from lockstep.state.frozen import Frozen
from lockstep.state.layouts import Replicated
from lockstep.state.registry import Agreement, Registry
from lockstep.tracking import generators, objects, ownership
from lockstep.tracking.changes import Update
from lockstep.tracking.namespaces import Namespace

# A gather that a dead rank had done its part of ends within this.
_SETTLE_SECONDS = 0.25
_OLD_TORCH = auto_resume.too_old("torch", auto_resume.OLDEST_TORCH)
_UNDO = "undo your change to the script, or use a new folder"
_TWICE = (
    "lockstep.resume was called twice, and both runs commit: pass all objects that train together"
    " to a single call"
)


class _Remembering:
    """The registry's rollback. The items themselves keep what a step changes before its commit."""

    def __init__(
        self, items: Iterable[Item], position: Position, is_reversible: Callable[[], bool]
    ) -> None:
        self._items = items
        self._position = position
        self.is_reversible = is_reversible

    def remember(self) -> None:
        for item in self._items:
            item.remember()

    def committed(self, tree: Tree) -> Tree:
        """The replica check notes its findings after the commit."""
        found = {"checked_step": self._position.checked_step}
        return tree | {POSITION: tree[POSITION] | found}


class ScriptState:
    """One training on one rank. Outside a job it only counts."""

    def __init__(self, items: Mapping[str, Item], turn: Turn, *, has_loop: bool) -> None:
        """`has_loop` says that the loop is the script's own. Call `begin` next."""
        self._agent = session.connect()
        self._turn = turn
        self._recovery = turn.recovery
        self._items = dict(items)
        models = {name: item for name, item in items.items() if isinstance(item, Model)}
        self._models = list(models.values())
        self.optimizers = [item for item in items.values() if isinstance(item, Optimizer)]
        gpus = (p.device.index for one in self._models for p in one.parameters if p.is_cuda)
        generators.model_gpus = list(dict.fromkeys(gpus))
        self._has_loop = has_loop
        self._rank = peers.rank()
        self.owner = turn.owner
        self.places = Places(turn.owner, has_loop=has_loop)
        self.position = Position(*turn.follows)
        self.first_step = self.position.step
        """The job's step at which this training began."""
        self._committed = Item(self.position)
        self._ranks = RankStates()
        self._resumed_from = {RESUMED: Constant(turn.resumed_from)} if turn.resumed_from else {}
        self._registry = self._new_registry()
        self._distribution = Distribution(items, self._registry) if turn.recovery else None
        self._samples = b""
        self.updates = Updates(self._registry, self._models, self.optimizers, self._before_update)
        self._frozen = Frozen({n: one.target for n, one in models.items() if not one.is_opaque})
        self._registry.add(FROZEN, self._frozen, Replicated(), Agreement.NONE)
        self.clock = WorkClock([p for one in self._models for p in one.parameters if turn.recovery])
        self._wrapped = WrappedModels(models, self._ranks)
        self._sharing = threading.Lock()
        self._commit_place: Place | None = None
        self._has_committed = False
        self._was_restored = False
        self._has_ended = False
        self._owes_vote = False
        self._checksums: list[int] = []
        self._hook: Any = None
        self.own: OwnState | None = None
        self.restart: Restart | None = None
        """Until a restored rank is back in its loop."""
        self.stored_position: Tree | None = None
        """That of a checkpoint of format 2."""
        self.notes: list[Callable[[Place], dict[str, bytes]]] = [self._own_notes]
        self.before_first_update: Callable[[], None] = lambda: None

    @property
    def is_live(self) -> bool:
        return self._recovery is not None

    @property
    def _device(self) -> torch.device:
        devices = (parameter.device for model in self._models for parameter in model.parameters)
        return next(devices, torch.device("cpu"))

    def _new_registry(self) -> Registry:
        ours = {POSITION: self._committed, RANKS: self._ranks, FINISHED: self._turn.finished}
        ours |= self._resumed_from
        models = {name: item for name, item in self._items.items() if isinstance(item, Model)}
        remembered = [*self._items.values(), *ours.values()]
        rollback = _Remembering(remembered, self.position, lambda: self.updates.is_reversible())
        modules = {name: one.target for name, one in models.items()}
        optimizers = {
            name: one.target if type(one) is Optimizer else None
            for name, one in self._items.items()
            if isinstance(one, Optimizer)
        }
        registry = Registry(self._device, modules, optimizers, rollback)
        for name, item in self._items.items():
            registry.add(name, item, Replicated(), compared=item.replicated)
        for name, item in ours.items():
            registry.add(name, item, Replicated(), Agreement.NONE)
        return registry

    # The start.

    def begin(
        self,
        *,
        roots: Mapping[str, Any] | None = None,
        more: Sequence[Namespace] = (),
        log_folders: Sequence[str] = (),
        step: int = 0,
        identity: Mapping[str, Any] | None = None,
    ) -> None:
        """Restores the training. `step` is where a framework stands by itself, and `identity` has
        the settings that tell this training from the script's others."""
        turn, recovery, agent = self._turn, self._recovery, self._agent
        self.position.step = self.first_step = self.first_step or step
        turn.end = self._end
        wrappers.awaits_restore = False
        if recovery or turn.ended_as:
            more = [*more, pipelining.namespace(self._remember_own)]
            self.own = OwnState(self._items, self.owner, self.places, roots or {}, more)
            paths = dict(enumerate([*log_folders, *trackers.log_folders]))
            named = {f"log folder {number}": path for number, path in paths.items()}
            frames = self.own.frames(self.places.here())
            self._built = settings.describe(self.own.changes, frames, named)
            if turn.is_automatic:
                rates = {f"learning rate {n}": v for n, v in enumerate(self._learning_rates())}
                self._built["identity"] = settings.identify({**(identity or {}), **rates})
            if not self._is_within_reach(self.own.changes.cut_at):
                turn.end = self._recovery = self.own = recovery = None
        self.find_wrappers()
        if turn.ended_as:
            self._load_finished()
        elif recovery:
            self._join(recovery)
        if agent:
            agent.step_offset = self.first_step - step
        if recovery and agent:
            if self._has_loop:
                self._hook = register_optimizer_step_pre_hook(self._on_step)
            for optimizer in self.optimizers:
                optimizer.announce_steps(self.before_step, self._registry.wait_for_readers)
            agent.before_exit = self._before_exit
            agent.begin_at(self.position.step)
        if self.restart:
            self.conclude_restart(is_over=self.position.stopped_at == START)
        if self.own and self.position.stopped_at == START:
            self.own.changes.expect_settings()

    def _remember_own(self) -> Callable[[], None]:
        assert self.own
        return self.own.remember()

    def _is_within_reach(self, cut_at: str | None) -> bool:
        """False if `autoResume` has to leave the training alone. All ranks agree."""
        is_strict = self._turn.is_automatic and not self._turn.allows_inexact_recovery
        if not (cut_at := next(filter(None, peers.gather(cut_at)), None) if is_strict else cut_at):
            return True
        limits = f"{ownership.LIMITS.objects} objects, {ownership.LIMITS.depth} references deep"
        problem = f"Lockstep follows at most {limits}, and stopped at {cut_at}"
        if not is_strict:
            warn(f"{problem}: if training changes anything beyond, pass that to lockstep.resume")
            return True
        problem += ": set spec.allowInexactRecovery if nothing beyond changes"
        if self._turn.peek():
            raise BadInput(problem)
        auto_resume.decline(problem)
        return False

    def _learning_rates(self) -> list[Any]:
        return [group.get("lr") for one in self.optimizers for group in one.target.param_groups]

    @functools.cached_property
    def _built_note(self) -> bytes:
        return objects.to_bytes(self._built | ({"numbers": {}} if self._rank else {}))

    def _join(self, recovery: Recovery) -> None:
        def step_of(state: Tree) -> tuple[int, int]:
            return state[POSITION]["step"], state[POSITION]["phase"]

        tracked = Tracked(
            self._registry, self._frozen, self.position, step_of, self._load, self._settle
        )
        recovery.round.peers.device = self._device
        assert self._distribution
        if self._turn.is_first:
            device_check.check(self._device)
            self._distribution.find(by_value=False, saved=self._turn.peek())
            recovery.track(tracked)
            recovery.restore(is_committed=False)
            recovery.begin()
            if not self._registry.is_replicated:
                self._distribution.find(by_value=True, around_change=recovery.resharding)
            if not self.restart:
                self._protect_shards()
            return
        self._distribution.find(by_value=True)
        self.position.job = self._turn.job_uid
        self._share_and_commit(self._update(self.places.here()), START)
        self.updates.back_up_weights(recovery.link)
        recovery.continue_with(tracked, self._turn.options)
        self._protect_shards()

    def _protect_shards(self) -> None:
        """So that a second fault before the first step finds copies on two nodes again."""
        if self._recovery and not self._registry.is_replicated:
            self.updates.commit()
            self._recovery.protect()

    def _load_finished(self) -> None:
        def missing(name: str, _: int) -> torch.Tensor:
            raise BadInput(f"the frozen {name} of a finished training has other values: {_UNDO}")

        self._load(self._frozen.put_back(dict(self._turn.ended_as or {}), missing))

    def _load(self, saved: Tree) -> None:
        assert self.own
        given = sorted(self._items.keys() - LOCKSTEPS_OWN)
        if (had := sorted(saved.keys() - LOCKSTEPS_OWN)) != given:
            raise BadInput(
                f"the saved state has {', '.join(had)}, but lockstep.resume was given"
                f" {', '.join(given)}: {_UNDO}"
            )
        self._was_restored = True
        self._ranks.load_state_dict(saved.get(RANKS))
        place = self.places.here(with_helpers=True)
        if self._ranks.latest.own and not self.restart:
            is_same_job = saved[POSITION]["job"] == self._turn.job_uid
            self.restart = Restart(self.own, self._ranks, self._built, is_same_job=is_same_job)
            self.restart.compare_settings(place, is_finished=bool(self._turn.ended_as))
        if self.restart:
            self.restart.restore(place)  # it may add the groups that an optimizer's state is of
        try:
            self._registry.load({"onGpu": []} | saved)
        except (RuntimeError, ValueError, KeyError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise BadInput(f"the saved state does not fit this script: {_UNDO}.\n{error}") from None
        if self.restart:
            self.restart.restore(place)
            self.restart.note_restored()
            self._checksums = own_state.checksums(self._items, self._frozen.untouched)
        elif RANKS not in saved:
            self.stored_position = saved[POSITION]
            format2.load_own_buffers(saved, self._items)

    def find_wrappers(self) -> None:
        self._wrapped.find(self.own, is_live=self.is_live)

    def _exchange(self, update: Update, point: str) -> None:
        self._ranks.exchange(update, point)
        self._wrapped.note_statistics(are_fresh=True)

    def enter(self, place: Place) -> None:
        """When a restored rank is back in its loop: undoes what the script has done on the way."""
        assert self.restart
        if any(
            peers.gather(
                own_state.checksums(self._items, self._frozen.untouched) != self._checksums
            )
        ):
            self._recovery.restore_again() if self._recovery else self._load_finished()
        self.restart.restore_and_check(place)

    def conclude_restart(self, *, is_over: bool = False) -> None:
        """Ends the job, or goes on with a warning, if any rank has doubts. All ranks call it."""
        assert self.restart
        restart = self.restart
        restart.raise_refusals()
        doubts, restart.doubts = restart.doubts, []
        if is_over or (restart.has_entered and (restart.has_sought or not self.position.batch)):
            self.restart = None
            self._protect_shards()
        self.refuse(doubts)

    def refuse(self, doubts: list[str], *, is_alone: bool = False) -> None:
        """All ranks call it, unless one `is_alone`, which then cannot save a checkpoint."""
        said = [doubts] if is_alone else peers.gather(doubts[:3])
        everyones = list(dict.fromkeys(one for some in said for one in some))
        if not everyones:
            return
        if self._turn.allows_inexact_recovery:
            for doubt in everyones:
                warn(f"the recovery is not exact: {doubt}")
            return
        if self._turn.is_automatic:
            raise InexactRecovery(". ".join(everyones[:3]))
        kept = "Run the job again in the same folder"
        if (recovery := self._recovery) and not is_alone and recovery.save_and_wait():
            kept = f"The checkpoint of step {self._committed.state_dict()['step']} is kept. {kept}"
        raise InexactRecovery(
            f"{'. '.join(everyones[:3])}. {kept}, with spec.allowInexactRecovery, to go on anyway"
        )

    # A step.

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        """Before any optimizer's step. A wrapper's is followed by that of the real one."""
        is_announced = (one.announces_steps and one.target is optimizer for one in self.optimizers)
        if is_optimizer_wrapper(optimizer) or any(is_announced):
            return
        if threading.current_thread() is threading.main_thread():
            self.before_step(optimizer)

    def before_step(self, optimizer: Any) -> None:
        if self.is_live:
            if self._has_loop and self.updates.has_stepped(optimizer) and not self.position.batch:
                self.updates.check_committed()
            self._check_first_update()
            trial.before_update(self.position.step + 1)
            self.updates.before_step(optimizer)

    def _check_first_update(self) -> None:
        check, self.before_first_update = self.before_first_update, lambda: None
        check()

    def _own_notes(self, _: Place) -> dict[str, bytes]:
        notes = {"built": self._built_note} | ({"samples": self._samples} if self._samples else {})
        if self._recovery and self._recovery.round.peers.signals.paused:
            notes["paused"] = b"."
        for key, paths in (("links", folders.links), ("tensorboard", trackers.log_folders)):
            notes |= {key: objects.to_bytes(paths)} if paths else {}
        return notes

    def _update(self, place: Place, *, starts_epoch: bool = False) -> Update:
        def notes() -> dict[str, bytes]:
            return {key: data for note in self.notes for key, data in note(place).items()}

        assert self.own
        return self.own.update(place, notes, is_between_epochs=starts_epoch)

    def _before_update(self) -> None:
        """A rank may die once the others have its gradient, and before its commit."""
        if self._registry.is_replicated:
            self._ranks.exchange(self._update(self._commit_place or self.places.here()), "update")

    def _settle(self) -> None:
        if self._sharing.acquire(timeout=_SETTLE_SECONDS):
            self._sharing.release()

    def commit(self, place: Place, steps: int = 1) -> bool:
        """False within an accumulation. Call `mark` or `vote` before the next step."""
        position, updates = self.position, self.updates
        if self._has_ended:
            raise BadInput(_TWICE)
        is_accumulating = self.is_live and self._is_accumulating()
        if self._turn.ended_as and not updates.is_accumulating():
            raise BadInput(f"a training that the run had finished now takes more steps: {_UNDO}")
        if self.is_live:
            self._check_first_update()
        position.step += steps
        if is_accumulating or not self._recovery:
            return not is_accumulating
        self._commit_place = place
        updates.note_collectives()
        assert self._distribution
        samples = self._distribution.samples()
        self._samples = objects.to_bytes(samples) if samples else b""
        position.phase, position.stopped_at, position.job = 0, COMMIT, self._turn.job_uid
        if updates.holds_lock:
            self._commit_before_sharing(self._update(place))
        else:
            updates.note_changes()
            self._share_and_commit(self._update(place), COMMIT)
        self._after_commit(self._recovery)
        self._owes_vote = True
        return True

    def _is_accumulating(self) -> bool:
        """Libraries that shard keep gradients out of sight, and one stage may skip its update. So
        there it goes by whether any rank has stepped."""
        if self._registry.is_replicated or not self._has_loop:
            return self.updates.is_accumulating()
        said = peers.gather([self.updates.is_idle, bool(self.optimizers)])
        return all(is_idle for is_idle, _ in said) and any(trains for _, trains in said)

    def _commit_before_sharing(self, update: Update) -> None:
        """The weights have changed for good, so this step must count even if the gather fails."""
        ranks = self._ranks
        with self._sharing:
            ranks.guess(update)
            self.updates.commit()
            self._exchange(update, COMMIT)
            with self._registry.backing_up():
                self.position.phase += 1
                self._committed.remember()
                ranks.remember()
        if ranks.differing:
            self.updates.prefer_taking_steps_back()

    def _share_and_commit(self, update: Update, point: str, *, starts_epoch: bool = False) -> None:
        with self._sharing:
            self._exchange(update, point)
            if starts_epoch:
                self._ranks.note_epoch_start()
            self.position.phase += 1
            self.updates.commit()

    def _after_commit(self, recovery: Recovery) -> None:
        recovery.link.heartbeat.work_seconds = self.clock.end_step()
        if self._agent and self.own:
            self._agent.unprotected = self.own.lost or _OLD_TORCH
        is_first, self._has_committed = not self._has_committed, True
        samples = [read_note(entries, "samples", {}) for entries in self._ranks.latest.own]
        if is_first or recovery.replicas.is_due() or Distribution.have_parted(samples):
            self._look_for_differences(recovery, is_first=is_first)
        self.updates.warn_of_collectives()
        if is_first:
            checks.can_be_restored(self._items | self._resumed_from)
            recovery.note_first_step()
            if self._registry.is_replicated:
                # Until now the agent kept what was restored, which the script may have changed.
                recovery.protect()
        if recovery.replicas.is_due():
            recovery.check_and_keep()

    def _look_for_differences(self, recovery: Recovery, *, is_first: bool = False) -> None:
        """The replica check is left to judge only what a wrapper keeps alike."""
        distribution, was_replicated = self._distribution, self._registry.is_replicated
        assert distribution
        is_new = is_first and not self._was_restored
        if is_new or distribution.needs_watching or not was_replicated:
            distribution.find(by_value=True, around_change=recovery.resharding)
        if was_replicated and not self._registry.is_replicated:
            recovery.protect()

    def mark(self, point: str, place: Place, *, starts_epoch: bool = False) -> None:
        """Commits what the script has done since the last step, so that this is not done again."""
        if self.is_live:
            self.updates.note_changes()
            self.position.stopped_at, self.position.job = point, self._turn.job_uid
            update = self._update(place, starts_epoch=starts_epoch)
            self._share_and_commit(update, point, starts_epoch=starts_epoch)
            self.vote()

    def note_epoch_start(self, place: Place) -> None:
        """In the middle of a step, where nothing can be committed."""
        if self.is_live:
            self._ranks.exchange(self._update(place, starts_epoch=True), "epoch")
            self._ranks.note_epoch_start()

    def any_rank_notes(self, key: str) -> bool:
        """At the last exchange."""
        return any(note_name(key) in entries for entries in self._ranks.latest.own)

    def note_workers_start(self) -> None:
        self._ranks.at_workers_start = self._ranks.at_epoch_start

    def note_left_epoch(self) -> None:
        """After `if run.step == last: break`, a restart must not take a further step."""
        position, last = self.position, self._committed.state_dict()
        if last and (last["epoch"], last["batch"]) == (position.epoch, position.batch):
            with self._registry.backing_up():
                position.phase += 1
                last.update(left_epoch=True, phase=position.phase)

    def back_up_weights(self) -> None:
        if self._recovery:
            self.updates.back_up_weights(self._recovery.link)

    def vote(self) -> None:
        """If one is owed since the last commit."""
        recovery, is_owed, self._owes_vote = self._recovery, self._owes_vote, False
        if not (recovery and is_owed):
            return
        trial.after_step(self.position.step)
        # A sharded state votes often. A replicated one hears of a pause with every exchange.
        if self._registry.is_replicated and self.any_rank_notes("paused"):
            self._pause(recovery)
        if not recovery.votes_after(self.position.step):
            return
        vote = recovery.vote()
        if vote.save:
            self._compare_replicas(recovery)
            recovery.save()
        if vote.pause:
            self._pause(recovery)
        self.clock.restart()

    def _compare_replicas(self, recovery: Recovery) -> None:
        self._look_for_differences(recovery)
        recovery.replicas.run()

    def _pause(self, recovery: Recovery) -> None:
        self._compare_replicas(recovery)
        recovery.link.send(Left())
        recovery.round.peers.signals.wait_until(lambda: False)

    def check_after_loop(self) -> None:
        """Where all ranks leave a loop, since the script may go on to save the weights itself.

        It raises nothing: this may be in a generator's clean-up, where an error would be ignored.
        """
        recovery, position = self._recovery, self.position
        is_unchecked = self._has_committed and position.step > position.checked_step
        if not (recovery and is_unchecked) or self.restart or peers.size() == 1:
            return
        try:
            if all(peers.gather(self.updates.is_as_committed)):
                self._compare_replicas(recovery)
        except Exception as error:
            is_bad_input = isinstance(error, BadInput)
            reason = "BadInput" if is_bad_input else "Exception"
            text = str(error) if is_bad_input else repr(error)
            recovery.link.send(Raised(reason, text, is_from_peer(error), unprinted=text))
            recovery.link.send(Left())
            recovery.round.peers.signals.wait_until(lambda: False)

    # The end.

    def _end(self) -> tuple[Tree | None, tuple[int, int]]:
        self._has_ended = True
        self._wrapped.note_statistics(are_fresh=False)
        if self._hook:
            self._hook.remove()
        if self.is_live and not self._committed.state_dict():
            self.updates.commit()  # it has taken no step
        state = None
        if self.is_live and self._registry.is_replicated and self.updates.is_idle:
            state = self._registry.export_committed()
            state.pop(FINISHED)
            frozen = self._frozen
            known = frozen.rebuildable if peers.size() > 1 else frozen.as_built
            state = frozen.leave_out(state, frozen.unchanged(state, known))
        self._recovery = None
        return state, (self.position.step, self.position.phase)

    def _before_exit(self) -> str | None:
        self.updates.give_up()
        folders.remove_links(folders.links)
        if self._committed.state_dict():
            trial.write_state(self._registry.export_committed, self._ranks.latest.of(self._rank))
        restart, position = self.restart, self.position
        if (
            restart
            and restart.has_skipped_its_epoch(position)
            and not self._turn.allows_inexact_recovery
        ):
            return (
                f"the restarted script has ended without going on in epoch {position.epoch}: start"
                " its loop at run.epoch"
            )
        return None

    def learning_rate(self) -> dict[str, Any]:
        with contextlib.suppress(LookupError):
            return {"learning_rate": self.optimizers[0].given.param_groups[0]["lr"]}
        return {}
