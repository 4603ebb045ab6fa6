"""A rank's own state: all that its training has changed, but for the weights and the moments."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lockstep.notices import warn
from lockstep.script import entropy, loaders
from lockstep.script.items import Item, Model, Optimizer
from lockstep.script.places import Place, Places
from lockstep.script.rank_states import States, note_name
from lockstep.state import fingerprint, packing
from lockstep.tracking import frames, objects, ownership, reach, values, watch
from lockstep.tracking.changes import Changes, Update
from lockstep.tracking.entries import Entry, is_part, read_entry
from lockstep.tracking.namespaces import Namespace
from lockstep.tracking.ownership import Ownership
from lockstep.tracking.source import Site

GENERATOR = "generator "
"""Begins the names of the process's generators."""
UNREDUCED = "unreduced parameters"
CURE = "keep it in numbers, tensors, lists and dicts, or in an object of a class of your own"

Keeps = Callable[[str, Entry | None, Any], bool]


def computed(path: str, read: Callable[[], dict[Any, Any]], write: Callable[..., Any]) -> Namespace:
    """Values that are in no variable. They are read at every update."""
    return Namespace(path, ("computed", path), read, write)


class _ModelState:
    """What each rank has for itself of a model: norm statistics, and what DDP does not reduce."""

    def __init__(self, model: Model, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self._optimizers = optimizers
        self._built = self._trained()
        self.reduced: set[int] | None = None
        """The ids of the parameters that DDP reduces, if it wraps the model."""
        norms = (one for one in model.target.modules() if isinstance(one, _NormBase))
        self._holders = [one._buffers for one in norms]

    def _trained(self) -> bytes:
        return bytes([parameter.requires_grad for parameter in self._model.parameters])

    def statistics(self) -> list[Tensor]:
        held = (one for holder in self._holders for one in holder.values())
        return [one for one in held if one is not None and not nn.parameter.is_lazy(one)]

    def _by_type(self) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for buffer in self.statistics():
            found.setdefault(f"statistics of {buffer.dtype}", []).append(buffer)
        return found

    def _unreduced(self, trained: bytes) -> dict[int, tuple[Tensor, Any]]:
        model = self._model
        if trained != self._built and self.reduced is not None:
            unfrozen = (one for one in model.parameters if one.requires_grad)
            if new := {id(one) for one in unfrozen} - self.reduced - model.unreduced:
                warn(
                    "parameters were unfrozen after DistributedDataParallel had wrapped the model,"
                    " so it does not average their gradients, and each rank trains its own copy"
                )
            model.unreduced |= new
            for optimizer in self._optimizers:
                optimizer.unreduced |= new
        return {
            index: (one.detach().clone(), [o.target.state.get(one) for o in self._optimizers])
            for index, one in enumerate(model.parameters if model.unreduced else ())
            if id(one) in model.unreduced
        }

    def read(self) -> dict[str, Any]:
        trained = self._trained()
        found: dict[str, Any] = {"requires_grad": None if trained == self._built else trained}
        for name, buffers in self._by_type().items():
            found[name] = _joined(buffers)
        return found | ({UNREDUCED: own} if (own := self._unreduced(trained)) else {})

    def take_statistics(self, path: str, states: States) -> None:
        """Rank 0's."""
        for name in self._by_type():
            self.write(name, read_entry(states.of(0)[f"{path} state.{name}"]).value)

    def write(self, name: str, value: Any) -> None:
        parameters = self._model.parameters
        if name == "requires_grad":
            for parameter, flag in zip(parameters, value or self._built, strict=False):
                if parameter.requires_grad != bool(flag):
                    parameter.requires_grad_(bool(flag))
        elif name == UNREDUCED:
            for index, (weights, states) in value.items():
                parameters[index].detach().copy_(weights)
                for optimizer, state in zip(self._optimizers, states, strict=True):
                    optimizer.target.state.update({parameters[index]: state} if state else {})
        elif sum(one.nbytes for one in self._by_type().get(name, ())) == len(value):
            buffers = self._by_type()[name]
            flat = packing.tensor_of(value).view(buffers[0].dtype).to(buffers[0].device)
            parts = flat.split([one.numel() for one in buffers])
            torch._foreach_copy_([one.data.view(-1) for one in buffers], parts)


def _joined(buffers: list[Tensor]) -> bytes:
    """From a GPU in one read."""
    if buffers[0].is_cpu:
        return b"".join(map(packing.raw_bytes, buffers))
    return packing.raw_bytes(torch.cat([one.reshape(-1) for one in buffers]))


class OwnState:
    """Its roots are the objects given to `resume`, and the variables of the functions around it."""

    def __init__(
        self,
        items: Mapping[str, Item],
        owner: Ownership,
        places: Places,
        roots: Mapping[str, Any],
        more: Sequence[Namespace],
    ) -> None:
        """`roots` and `more` are a framework's."""
        self._places = places
        optimizers = [one for one in items.values() if isinstance(one, Optimizer)]
        self.models = {
            name: _ModelState(one, optimizers)
            for name, one in items.items()
            if isinstance(one, Model)
        }
        given = {name: item.given for name, item in items.items()}
        given |= {f"{GENERATOR}{n}": one for n, one in entropy.process_generators().items()}
        given |= {"persistent workers": loaders.persistent, **roots}
        stack = places.stack()
        of_modules = [one.f_globals for one in stack if one.f_code.co_name == "<module>"]
        unwatched = {*map(id, of_modules), *(id(one.target.state) for one in optimizers)}
        for name, model in self.models.items():
            item = items[name]
            assert isinstance(item, Model)
            unwatched.update(
                map(id, [*item.parameters, *item.weights.values(), *model.statistics()])
            )
        unwatched.update(id(weight) for one in optimizers for weight in one.own_weights)
        namespaces = [
            *more,
            *(computed(f"{name} state", one.read, one.write) for name, one in self.models.items()),
            *(n for f in stack for n in reach.globals_of(frames.name_of(f), f.f_code, f.f_globals)),
        ]
        self.dropped: set[str] = set()
        """The large variables that only the rest of the loop's body reads, at the last update."""
        self.changes = Changes(
            given, self.frames(places.here()), owner, more=namespaces, unwatched=unwatched
        )
        self._notes: dict[str, bytes] = {}
        self.lost: str | None = None
        """Why a recovery from the last update would not be exact."""

    def frames(self, place: Place) -> list[Namespace]:
        stack = (one for one in self._places.stack() if one.f_code in place.sites)
        return [self._of_frame(one, place.sites[one.f_code]) for one in stack]

    def _of_frame(self, frame: FrameType, site: Site | None) -> Namespace:
        namespace = frames.namespace_of(frame, site and site.live)
        if site is None:
            return namespace
        transient = site.live - site.loops[-1].live if site.loops else ()

        def read() -> dict[str, Any]:
            found = namespace.read()
            for name in transient:
                if values.size_of(found.get(name)) > ownership.ACTIVATION_BYTES:
                    self.dropped.add(name)
                    del found[name]
            for name in site.from_progress:  # the script has put it in its place itself
                if watch.is_iterator(found.get(name)):
                    del found[name]
            return found

        return namespace._replace(read=read)

    def update(
        self, place: Place, notes: Callable[[], dict[str, bytes]], *, is_between_epochs: bool
    ) -> Update:
        """With Lockstep's own `notes` among the entries."""
        self.dropped = set()
        update = self.changes.update(self.frames(place), is_between_epochs=is_between_epochs)
        sent, self._notes = {} if update.is_whole else self._notes, notes()
        update.entries |= {note_name(key): None for key in sent.keys() - self._notes.keys()}
        update.entries |= {note_name(k): v for k, v in self._notes.items() if sent.get(k) != v}
        self.lost = None
        for name, kind in self.changes.lost.items():
            self.lost = (
                f"{name} holds a {kind} that changes, so a recovery will not be exact: {CURE}"
            )
            warn(self.lost)
        return update

    def present(self, place: Place) -> States:
        entries, tensors = self.changes.whole(self.frames(place))
        return States([entries], tensors)

    def restore(
        self, states: States, rank: int, place: Place, keeps: Keeps = lambda *_: False
    ) -> dict[str, str]:
        """Returns what it could not restore."""
        with torch.no_grad():
            return self.changes.restore(states.of(rank), states.shared, self.frames(place), keeps)

    def remember(self) -> Callable[[], None]:
        """Gives a function that puts the present state back, from the same place in the script."""
        place = self._places.here()
        present = self.present(place)

        def put_back() -> None:
            self.restore(present, 0, place)

        return put_back

    def differences(self, states: States, rank: int, place: Place) -> list[str]:
        """The variables that are not as they were saved, though they have been restored."""
        found, now = [], self.present(place).of(0)
        for name, data in states.of(rank).items():
            if is_part(name) or name not in now or b"uncopied" in data + now[name]:
                continue
            pair = (read_entry(one).value for one in (data, now[name]))
            with contextlib.suppress(RecursionError):
                saved, present = map(objects.essence, pair)
                found += [name] * (saved != present)
        return found


def checksums(items: Mapping[str, Item], skipped: Collection[int]) -> list[int]:
    """Of the weights and the moments as they are now, but for those of the `skipped` ids."""
    tensors: list[Tensor] = [
        p for one in items.values() if isinstance(one, Model) for p in one.weights.values()
    ]
    states = [
        list(one.target.state.values()) for one in items.values() if isinstance(one, Optimizer)
    ]
    tensors = [one for one in tensors if not (nn.parameter.is_lazy(one) or id(one) in skipped)]
    return fingerprint.of_tensors([*tensors, *packing.tensors_of(states).values()])
