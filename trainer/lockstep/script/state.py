"""What `lockstep.resume` and the integrations share: restore a script's state, and commit steps."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.errors import BadInput
from lockstep.reporting import client
from lockstep.script import checks, hooks, link, loaders, peers, seeds
from lockstep.script.buffers import BufferSync
from lockstep.script.handover import Handover
from lockstep.script.items import Item, Model, Optimizer, OwnBuffers, Tree
from lockstep.script.position import Position
from lockstep.script.shards import Shards
from lockstep.script.updates import Updates
from lockstep.state.dtensors import DTensorRows
from lockstep.state.layouts import PerRank, Replicated, Sharded
from lockstep.state.registry import Registry
from lockstep.state.sections import COPIES_STATE

CHECK_REPLICAS_EVERY_STEPS = 500
_BUFFERS = "ownBuffers"


def fetch(checkpoint_every_seconds: float) -> Tree | None:
    """The state to go on from: a survivor's, or a checkpoint's. None at the start of a run."""
    path = ask_agent(checkpoint_every_seconds, is_sharded=False).get("path")
    saved: Tree | None = path and torch.load(path, "cpu", weights_only=True, mmap=True)
    return saved


def ask_agent(checkpoint_every_seconds: float, *, is_sharded: bool) -> link.Message:
    """Where the state is. Empty outside an InPlace job."""
    if not (isinstance(checkpoint_every_seconds, int | float) and checkpoint_every_seconds > 0):
        raise BadInput("lockstep.resume: checkpoint_every_seconds must be a number above 0")
    hooks.install()
    if (agent := link.connect()) is None:
        if client.VARIABLE in os.environ:
            link.warn("lockstep.resume restores nothing without spec.restartStrategy: InPlace")
        return {}
    if agent.has_resumed:
        raise BadInput("lockstep.resume was called twice: pass all objects to a single call")
    agent.has_resumed = True
    wishes = {"checkpointEverySeconds": checkpoint_every_seconds, "isSharded": is_sharded}
    return wishes | agent.ask("resume", **wishes)


def is_sharded(items: Mapping[str, Item]) -> bool:
    return any(isinstance(item, Model) and item.sharded for item in items.values())


class Sharding(NamedTuple):
    """In place of a saved state, which a rank can read only once it knows its own shards."""

    reply: link.Message
    second_copy: bool


class _Remembering:
    """The registry's rollback. The items themselves keep what a step changes before its commit."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = items

    def remember(self) -> None:
        for item in self._items:
            item.remember()

    def committed(self, tree: Tree) -> Tree:
        return tree

    def is_reversible(self) -> bool:
        return True


class ScriptState:
    """One rank's registry, and its way through the data. Outside a job it only counts and seeds."""

    def __init__(
        self, items: Mapping[str, Item], saved: Tree | Sharding | None, step: int = 0
    ) -> None:
        """`step` is where a framework stands by itself, which counts if nothing was saved."""
        checks.one_group()
        if is_sharded(items) and not isinstance(saved, Sharding):
            raise BadInput(
                "the one-line resume needs the whole model on every rank, and this one is sharded:"
                " remove it and use the framework's checkpoints, or write a loop with fully_shard"
            )
        self._agent, self.position = link.connect(), Position(step)
        self._items, self._committed = dict(items), Item(self.position)
        self._models = [item for item in items.values() if isinstance(item, Model)]
        self.optimizers = [item for item in items.values() if isinstance(item, Optimizer)]
        self._registry = self._new_registry({**items, "position": self._committed})
        self._updates = Updates(self._registry, self._models, self.optimizers, self._share)
        self._wrappers: list[DistributedDataParallel] = []
        self._buffer_syncs: list[BufferSync] = []
        self._loader: Any = None
        self._loader_states: list[torch.Tensor] = []
        self._first_step_hook: Any = None
        self._uses_batches = self._may_have_ended = False
        self._replicas_agree = True
        self._own_seeds = seeds.Seeds()
        self._shards: Shards | None = None
        sharding = saved if isinstance(saved, Sharding) else None
        tree = self._read_shards(saved) if isinstance(saved, Sharding) else saved
        copies_state = bool(tree and tree.pop(COPIES_STATE, False))
        if tree:
            self._restore(tree)
        self._first_step = self.position.step
        self._share_seeds()
        self._find_wrappers()
        if self._agent:
            checks.has_scheduler(items, self.optimizers)
            Handover(self._agent, self._registry, self._updates, self._shards)
            self._agent.begin_at(self.position.step)
        if self._agent and self._shards and sharding:
            # The agents drop the state that was restored, so this one counts as committed.
            self._updates.lock()
            self._updates.commit()
            self._agent.commit(self.position.step)
            self._shards.begin(second_copy=sharding.second_copy, copies_state=copies_state)

    def _read_shards(self, sharding: Sharding) -> Tree | None:
        if not self._agent:
            return None
        optimizers = {n: item for n, item in self._items.items() if isinstance(item, Optimizer)}
        self._shards = Shards(self._agent, self._registry, optimizers, self._device)
        return self._shards.read(sharding.reply)

    @property
    def _device(self) -> torch.device:
        devices = (parameter.device for model in self._models for parameter in model.parameters)
        return next(devices, torch.device("cpu"))

    def _new_registry(self, items: Mapping[str, Item]) -> Registry:
        models = {name: item for name, item in items.items() if isinstance(item, Model)}
        modules = {name: model.target for name, model in models.items()}
        registry = Registry(self._device, modules, _Remembering(items.values()))
        sharded = {name: model.sharded for name, model in models.items() if model.sharded}
        layout = Sharded(DTensorRows(sharded)) if sharded and self._agent else Replicated()
        for name, item in items.items():
            registry.add(name, item, layout)
        if sharded:
            registry.add(_BUFFERS, OwnBuffers({name: models[name] for name in sharded}), PerRank())
        return registry

    def _restore(self, saved: Tree) -> None:
        cure = "undo your change to the script, or use a new folder"
        if (had := sorted(saved.keys() - {"position", "onGpu", _BUFFERS})) != sorted(self._items):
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
            link.warn(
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
        for batch in loaders.rest_of_epoch(
            loader, self.seeds, position.epoch, position.batch, saved
        ):
            position.batch += 1
            if self._agent:
                self._agent.beat()
            yield batch
            self._updates.check_committed()

    # A step.

    def watch_optimizers(self) -> None:
        """For a loop that has no hook of its own before the update."""

        def check(optimizer: Any, *_: Any) -> None:
            checks.is_tracked(optimizer, self._models, self.optimizers)

        if self._agent:
            self._first_step_hook = register_optimizer_step_pre_hook(check)
            for item in self.optimizers:
                item.target.register_step_pre_hook(functools.partial(self._on_step, item))
                if shards := self._shards:
                    item.target.register_step_post_hook(
                        lambda *_: shards.second_copy.after_update()
                    )

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._uses_batches:
            self._updates.check_committed()
        self.before_step(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._agent:
            is_second_step = self.position.step == self._first_step + 1 and self._updates.is_idle
            if is_second_step:
                self._updates.warn_if_changed()
            copy = self._shards.second_copy if self._shards and self._updates.is_idle else None
            if copy:
                copy.before_update()
            elif self._shards:
                self._shards.second_copy.doubt()  # a second step before the commit
            self._updates.before_step(optimizer)
            if copy:
                copy.update_copies()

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
        position, updates = self.position, self._updates
        is_first = position.step == self._first_step
        if self._agent:
            updates.note_collectives()
            copy = self._shards.second_copy if self._shards and updates.is_idle else None
            if copy:  # a gradient scaler has skipped the optimizer's step
                copy.before_update(is_skipped=True)
            updates.lock()
            if copy:
                copy.update_copies()
            if is_first:
                self._share()  # the first of several optimizers has taken the lock early
            position.loaders = self._loader_states if self._loader is not None else []
        position.step = position.step + 1 if step is None else step
        if self._agent:
            updates.commit()
            if is_first:
                self._check_first_step()
            if self._shards:
                self._shards.second_copy.after_commit(can_replay=not updates.needs_backups)
            self._agent.commit(position.step)
            if self._shards:
                self._shards.save_if_due(position.step)
            if is_first or position.step % CHECK_REPLICAS_EVERY_STEPS == 0:
                self._check_replicas()
        self.seeds.apply(seeds.STEP, position.step)

    def _check_first_step(self) -> None:
        if self._first_step_hook:
            self._first_step_hook.remove()
        if self._may_have_ended:
            link.warn(
                f"the script had left its loop at step {self._first_step}, but is training again"
                " after the restart. To stop at that step, also check run.step before each epoch"
            )
        checks.can_be_restored(self._items)
        if self._loader is not None:
            checks.can_be_restored({"loader": _remembered(self._loader)})

    def _check_replicas(self) -> None:
        if self._replicas_agree and peers.size() > 1:
            self._replicas_agree = checks.replicas_agree(self._models, self.position.step)

    def learning_rate(self) -> dict[str, Any]:
        with contextlib.suppress(LookupError):
            return {"learning_rate": self.optimizers[0].target.param_groups[0]["lr"]}
        return {}


def _remembered(target: Any) -> Item:
    item = Item(target)
    item.remember()
    return item
