"""What `lockstep.resume` and the integrations share: restore a script's state, and commit steps."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.protocol.rank_messages import Join, Left
from lockstep.recovery.context import Tracked
from lockstep.recovery.handover import LINEAGE
from lockstep.recovery.recovery import Options, Recovery
from lockstep.reporting import client
from lockstep.script import checks, hooks, loaders, peers, seeds, session
from lockstep.script.buffers import BufferSync
from lockstep.script.items import Item, Model, Optimizer, OwnBuffers, Tree
from lockstep.script.position import Position
from lockstep.script.updates import Updates
from lockstep.script.work_clock import WorkClock
from lockstep.state.dtensors import DTensorRows
from lockstep.state.frozen import Frozen
from lockstep.state.layouts import PerRank, Replicated, Sharded
from lockstep.state.registry import Agreement, Registry

CHECK_REPLICAS_EVERY_STEPS = 500
_BUFFERS, _FROZEN = "ownBuffers", "frozenChecksums"
_LOCKSTEPS_OWN = {"position", "onGpu", _BUFFERS, _FROZEN, LINEAGE}


def join_round(
    checkpoint_every_seconds: float, *, is_sharded: bool = False, second_copy: bool = True
) -> Recovery | None:
    """On every rank, once the process group exists. None outside an InPlace job."""
    if not (isinstance(checkpoint_every_seconds, int | float) and checkpoint_every_seconds > 0):
        raise BadInput("lockstep.resume: checkpoint_every_seconds must be a number above 0")
    hooks.install()
    if (agent := session.connect()) is None:
        if client.VARIABLE in os.environ:
            warn("lockstep.resume restores nothing without spec.restartStrategy: InPlace")
        return None
    if agent.has_resumed:
        raise BadInput("lockstep.resume was called twice: pass all objects to a single call")
    agent.has_resumed = True
    checks.one_group()
    agent.link.send(Join(is_sharded=is_sharded))
    signals = agent.link.next_round()
    assert signals
    options = Options(checkpoint_every_seconds, CHECK_REPLICAS_EVERY_STEPS, second_copy)
    recovery = Recovery(agent.link, options)
    recovery.enter(peers.DefaultGroup(signals))
    return recovery


def is_sharded(items: Mapping[str, Item]) -> bool:
    return any(isinstance(item, Model) and item.sharded for item in items.values())


def refuse_if_sharded(items: Mapping[str, Item]) -> None:
    if is_sharded(items):
        raise BadInput(
            "the one-line resume needs the whole model on every rank, and this one is sharded:"
            " remove it and use the framework's checkpoints, or write a loop with fully_shard"
        )


class _Remembering:
    """The registry's rollback. The items themselves keep what a step changes before its commit."""

    def __init__(self, items: Iterable[Item], position: Position) -> None:
        self._items = items
        self._position = position

    def remember(self) -> None:
        for item in self._items:
            item.remember()

    def committed(self, tree: Tree) -> Tree:
        """The replica check notes its findings after the commit."""
        found = {"checked_step": self._position.checked_step, "repaired": self._position.repaired}
        return tree | {"position": tree["position"] | found}

    def is_reversible(self) -> bool:
        return True


class ScriptState:
    """One rank's registry, and its way through the data. Outside a job it only counts and seeds."""

    def __init__(self, items: Mapping[str, Item], recovery: Recovery | None, step: int = 0) -> None:
        """`step` is where a framework stands by itself, which counts if nothing was saved."""
        self._agent = session.connect()
        self._recovery = recovery
        self.position = Position(step)
        self._items = dict(items)
        self._committed = Item(self.position)
        self._models = [item for item in items.values() if isinstance(item, Model)]
        self.optimizers = [item for item in items.values() if isinstance(item, Optimizer)]
        self._registry = self._new_registry({**items, "position": self._committed})
        self._updates = Updates(self._registry, self._models, self.optimizers, self._share)
        self._wrappers: list[DistributedDataParallel] = []
        self._buffer_syncs: list[BufferSync] = []
        self._loader: Any = None
        self._loader_states: list[torch.Tensor] = []
        self._first_step_hook: Any = None
        self._uses_batches = False
        self._may_have_ended = False
        self._owes_vote = False
        self._clock = WorkClock([p for one in self._models for p in one.parameters if recovery])
        self._own_seeds = seeds.Seeds()
        if recovery:
            self._restore(recovery)
        self._first_step = self.position.step
        self._share_seeds()
        self._find_wrappers()
        if recovery and self._agent:
            checks.has_scheduler(items, self.optimizers)
            self._agent.before_exit = self._updates.give_up
            self._agent.begin_at(self.position.step)
            recovery.begin()
        if recovery and not self._registry.is_replicated:
            # So that a second fault before the first step finds copies on two nodes again.
            self._updates.lock()
            self._updates.commit()
            recovery.protect()

    @property
    def _device(self) -> torch.device:
        devices = (parameter.device for model in self._models for parameter in model.parameters)
        return next(devices, torch.device("cpu"))

    def _new_registry(self, items: Mapping[str, Item]) -> Registry:
        models = {name: item for name, item in items.items() if isinstance(item, Model)}
        modules = {name: model.target for name, model in models.items()}
        registry = Registry(self._device, modules, _Remembering(items.values(), self.position))
        sharded = {name: model.sharded for name, model in models.items() if model.sharded}
        layout = Sharded(DTensorRows(sharded)) if sharded and self._agent else Replicated()
        for name, item in items.items():
            registry.add(name, item, layout, compared=item.replicated)
        if sharded:
            registry.add(_BUFFERS, OwnBuffers({name: models[name] for name in sharded}), PerRank())
        return registry

    def _restore(self, recovery: Recovery) -> None:
        def step_of(state: Tree) -> tuple[int, bool]:
            return state["position"]["step"], state["position"]["left_epoch"]

        frozen = Frozen({n: one.target for n, one in self._items.items() if isinstance(one, Model)})
        self._registry.add(_FROZEN, frozen, Replicated(), Agreement.NONE)
        tracked = Tracked(self._registry, frozen, self.position, step_of, self._load)
        recovery.round.peers.device = self._device
        recovery.track(tracked, check_unchanged=self._updates.warn_if_changed)
        # DDP has made the ranks' frozen weights alike, so that says nothing of a new process's.
        recovery.restore(learns_frozen=False)

    def _load(self, saved: Tree) -> None:
        cure = "undo your change to the script, or use a new folder"
        if (had := sorted(saved.keys() - _LOCKSTEPS_OWN)) != sorted(self._items):
            raise BadInput(
                f"the saved state has {', '.join(had)}, but lockstep.resume was given"
                f" {', '.join(sorted(self._items))}: {cure}"
            )
        try:
            self._registry.load({"onGpu": []} | saved)
        except (RuntimeError, ValueError, KeyError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise BadInput(f"the saved state does not fit this script: {cure}.\n{error}") from None

    def _share_seeds(self) -> None:
        position, ranks = self.position, peers.size()
        if (before := len(position.seeds)) != ranks:
            position.seeds = list(map(peers.decode, peers.gather(self._own_seeds.bases)))
        if before not in (0, ranks):
            position.batch, position.loaders = position.batch * before // ranks, []
            warn(
                f"the state is from {before} ranks, and there are now {ranks}: the script's global"
                f" batch size may differ, and epoch {position.epoch} may repeat or miss samples"
            )
        self.seeds = seeds.Seeds(position.seeds[peers.rank()])
        self.seeds.apply(seeds.STEP, position.step)

    def _find_wrappers(self) -> None:
        self._wrappers = peers.wrappers_of([model.given for model in self._models])
        for wrapper in self._wrappers:
            peers.pin_buckets(wrapper)
            if self._agent and wrapper.broadcast_buffers and peers.size() > 1:
                self._buffer_syncs.append(BufferSync(wrapper))

    # The data.

    def note_own_epochs(self) -> None:
        if not (self._uses_batches or self._wrappers):
            self._find_wrappers()  # the script may have wrapped its model after `resume`
        self._uses_batches = True

    def note_break(self) -> None:
        """After `if run.step == last: break`, a restart must not take a further step."""
        position, last = self.position, self._committed.state_dict()
        if last and (last["epoch"], last["batch"]) == (position.epoch, position.batch):
            with self._registry.backing_up():
                last["left_epoch"] = True
        position.epochs_cut_short += 1
        self.back_up_weights()

    def note_skipped_break(self) -> None:
        """The code that left the loop does not run again, and may have meant to end training."""
        self._may_have_ended = not self.position.epochs_cut_short
        self.position.epochs_cut_short += 1

    def begin_epoch(self, epoch: int) -> None:
        position = self.position
        position.epoch, position.batch, position.left_epoch, position.loaders = epoch, 0, False, []
        self._loader = None

    def rest_of_epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        position = self.position
        self._loader = loader if loaders.is_stateful(loader) else None
        saved = peers.decode(position.loaders[peers.rank()]) if position.loaders else None
        self._clock.restart()  # the last epoch's evaluation is no part of a step
        for batch in loaders.rest_of_epoch(
            loader, self.seeds, position.epoch, position.batch, saved
        ):
            position.batch += 1
            if self._agent:
                self._agent.beat()
            yield batch
            self._updates.check_committed()
            self._vote_if_owed()

    # A step.

    def watch_optimizers(self) -> None:
        """For a loop that has no hook of its own before the update."""

        def check(optimizer: Any, *_: Any) -> None:
            checks.is_tracked(optimizer, self._models, self.optimizers)

        if self._agent:
            self._first_step_hook = register_optimizer_step_pre_hook(check)
            for item in self.optimizers:
                item.target.register_step_pre_hook(functools.partial(self._on_step, item))

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._uses_batches:
            self._updates.check_committed()
        self.before_step(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._agent:
            is_second_step = self.position.step == self._first_step + 1 and self._updates.is_idle
            if is_second_step:
                self._updates.warn_if_changed()
            self._updates.before_step(optimizer)

    def back_up_weights(self) -> None:
        if self._agent:
            self._updates.back_up_weights()

    def _share(self) -> None:
        """What only one rank has reaches the others before any of them changes its weights."""
        if self._loader is not None:
            self._loader_states = peers.gather(self._loader.state_dict())
        for buffers in self._buffer_syncs:
            buffers.run()

    def commit(self, step: int | None = None) -> None:
        """`step` is for a framework that counts its steps in its own way."""
        position, updates, recovery = self.position, self._updates, self._recovery
        is_first = position.step == self._first_step
        if recovery:
            updates.note_collectives()
            updates.lock()
            if is_first:
                self._share()  # the first of several optimizers has taken the lock early
            position.loaders = self._loader_states if self._loader is not None else []
        position.step = position.step + 1 if step is None else step
        if recovery:
            updates.commit()
            recovery.link.heartbeat.work_seconds = self._clock.end_step()
            if is_first:
                self._check_first_step()
            if is_first and self._registry.is_replicated:
                # Until now the agent kept what was restored, which the script may have changed.
                recovery.protect()
            if recovery.replicas.is_due():
                recovery.replicas.run()
            # In a loop over `batches` that waits until it is known whether a `break` follows.
            self._owes_vote = self._uses_batches and not self._owes_vote
            if not self._owes_vote:
                self._vote(recovery)
        self.seeds.apply(seeds.STEP, position.step)

    def _vote_if_owed(self) -> None:
        if self._recovery and self._owes_vote and self._updates.is_idle:
            self._owes_vote = False
            self._vote(self._recovery)

    def _vote(self, recovery: Recovery) -> None:
        if not recovery.votes_after(self.position.step):
            return
        vote = recovery.vote()
        if vote.save:
            recovery.replicas.run()
            recovery.save()
        if vote.pause:
            recovery.link.send(Left())
            recovery.round.peers.signals.wait_until(lambda: False)
        self._clock.restart()

    def _check_first_step(self) -> None:
        if self._first_step_hook:
            self._first_step_hook.remove()
        if self._may_have_ended:
            warn(
                f"the script had left its loop at step {self._first_step}, but is training again"
                " after the restart. To stop at that step, also check run.step before each epoch"
            )
        checks.can_be_restored(self._items)
        if self._loader is not None:
            checks.can_be_restored({"loader": _remembered(self._loader)})

    def learning_rate(self) -> dict[str, Any]:
        with contextlib.suppress(LookupError):
            return {"learning_rate": self.optimizers[0].target.param_groups[0]["lr"]}
        return {}


def _remembered(target: Any) -> Item:
    item = Item(target)
    item.remember()
    return item
