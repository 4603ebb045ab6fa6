"""Undoes what forward and backward passes change, so that a step can be done again exactly.

Buffers and attributes are remembered at every commit. Parameters, other tensors and the objects
in `Recipe.state` are too large for that, and are remembered once a pass has changed them.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.collectives.group import Group
from lockstep.recipe import Stateful
from lockstep.state import fingerprint, packing, transfer
from lockstep.tracking import stamps, values
from lockstep.training.tracking.attributes import Attributes
from lockstep.training.tracking.buffers import Buffers, part_of
from lockstep.training.tracking.trainable import Trainable

_PROBE_EVERY_STEPS = 512


def is_probed(step: int) -> bool:
    """Whether to compare contents in this step. Only that shows a write through `.data`."""
    return step & (step - 1) == 0 or step % _PROBE_EVERY_STEPS == 0


class Shared(NamedTuple):
    """What passes changed on some rank, with rank 0's values on the other ranks."""

    objects: list[str]
    has_new_shapes: bool
    received: dict[str, Any]


class SideEffects:
    """The registry's `Rollback`, and an item of the state: the names of what passes change."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        objects: Mapping[str, Stateful],
        parts: tuple[Buffers, Attributes, Trainable],
    ) -> None:
        """`objects` are those in `Recipe.state` that are no modules."""
        self._modules, self._objects = modules, objects
        self._buffers, self._attributes, self._trainable = parts
        self._parameters = self._trainable.by_name
        self._changing: set[str] = set()
        self._copies: dict[str, Any] = {}
        self._probe: dict[str, int] | None = None
        self._has_new_shapes = self._passes_are_over = False
        self._find_tensors()
        self.remember()

    def _find_tensors(self) -> None:
        self._tensors = self._parameters | self._buffers.others | self._attributes.tensors()

    def _read_versions(self) -> dict[str, object]:
        versions: dict[str, object] = {n: stamps.version_of(t) for n, t in self._tensors.items()}
        return versions | {name: _versions_in(o.state_dict()) for name, o in self._objects.items()}

    def _read_contents(self, move: Callable[[Tensor], Tensor] = lambda t: t) -> dict[str, int]:
        named = [(name, t) for name, t in self._tensors.items() if name not in self._changing]
        for name in self._objects.keys() - self._changing:
            named += [
                (name, t)
                for t in packing.tensors_of(dict(self._objects[name].state_dict())).values()
            ]
        totals = dict.fromkeys((name for name, _ in named), 0)
        for (name, _), total in zip(
            named, fingerprint.of_tensors(move(t) for _, t in named), strict=True
        ):
            totals[name] += total
        return totals

    def _changed(self, move: Callable[[Tensor], Tensor] = lambda t: t) -> set[str]:
        """Since the last commit."""
        versions, changed = self._read_versions(), set()
        if versions != self._versions:
            changed = {
                name for name, version in versions.items() if version != self._versions[name]
            }
        if probe := self._probe:
            changed |= {
                name
                for name, total in self._read_contents(move).items()
                if total != probe.get(name)
            }
        return changed

    # In the order of a step.

    def probe(self) -> None:
        self._probe = self._read_contents()

    def after_passes(self) -> bool:
        """Refuses what could not be restored. Says whether `share` is needed."""
        self._attributes.check_passes()
        self._trainable.check_passes()
        self._changing |= self._changed()
        self._passes_are_over, self._has_new_shapes = True, self._buffers.have_new_shapes()
        return self._has_new_shapes or not self._changing.isdisjoint(self._objects)

    def share(self, group: Group) -> Shared:
        """Fetches from rank 0 what the last gradient bucket could not carry. It changes nothing."""
        said = group.gather([self._has_new_shapes, sorted(self._changing & self._objects.keys())])
        names = sorted({name for _, names in said for name in names})
        has_new_shapes, tree = any(flag for flag, _ in said), dict[str, Any]()
        if group.rank == 0:
            tree = {name: self._objects[name].state_dict() for name in names}
            if has_new_shapes:
                tree |= {
                    "attributes": self._attributes.current(),
                    "buffers": self._buffers.export(),
                }
        received = transfer.broadcast(group, tree)
        return Shared(names, has_new_shapes, received if group.rank else {})

    def adopt(self, buffers: Tensor | None, shared: Shared | None) -> None:
        """Takes rank 0's side effects in place of this rank's own."""
        objects, has_new_shapes, received = shared or Shared([], False, {})
        self._changing.update(objects)
        for name in objects if received else ():
            self._objects[name].load_state_dict(received[name])
        if not has_new_shapes:
            self._buffers.assign(buffers)
        elif received:
            self._attributes.load_state_dict(received["attributes"])
            self._buffers.replace(received["buffers"])

    def remember(self) -> None:
        self._trainable.remember()
        if any([self._attributes.remember(), self._buffers.remember()]):
            self._find_tensors()
        copies: dict[str, Any] = {}
        for name in self._changing:
            if name in self._objects:
                copies[name] = _copy_of(self._objects[name].state_dict())
            elif name in self._tensors:
                copies[name] = self._tensors[name].detach().clone()
        self._copies = copies
        self._start_over()

    def _start_over(self) -> None:
        self._probe, self._versions, self._passes_are_over = None, self._read_versions(), False

    def is_reversible(self) -> bool:
        """False in the step that first changes something. It needs no GPU kernel."""
        # After the passes, an update that is queued on the GPU changes the versions too.
        unseen = set() if self._passes_are_over else self._changed(Tensor.cpu)
        return (self._changing & self._versions.keys()) | unseen <= self._copies.keys()

    def roll_back(self) -> None:
        self._attributes.roll_back()
        self._trainable.roll_back()
        self._buffers.roll_back()
        for name, kept in self._copies.items():
            if name in self._objects:
                self._objects[name].load_state_dict(_copy_of(kept))
            else:
                values.overwrite_tensor(self._tensors[name], kept)
        self._start_over()

    def committed(self, tree: dict[str, Any]) -> dict[str, Any]:
        by_address = self._buffers.put_committed(tree)
        kept = {id(self._tensors[n]): t for n, t in self._copies.items() if n in self._tensors}
        for root, module in self._modules.items() if kept else ():
            saved = part_of(tree, root)
            for key, parameter in module.named_parameters(remove_duplicate=False):
                if key in saved and id(parameter) in kept:
                    saved[key] = kept[id(parameter)]
        for name, value in self._copies.items():
            if name in self._objects:
                tree["state"][name.removeprefix("state/")] = value
            else:
                by_address[stamps.address_of(self._tensors[name]), self._tensors[name].shape] = (
                    value
                )
        return dict(
            packing.map_tensors(
                tree, lambda _, t: by_address.get((stamps.address_of(t), t.shape), t)
            )
        )

    def state_dict(self) -> dict[str, Any]:
        return {"changing": sorted(self._changing)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._changing = set(saved.get("changing", ()))


def _versions_in(tree: Any) -> object:
    if isinstance(tree, Tensor):
        return stamps.version_of(tree)
    if isinstance(tree, Mapping):
        return {key: _versions_in(value) for key, value in tree.items()}
    if not isinstance(tree, list | tuple):
        return repr(tree)
    is_flat = set(map(type, tree)).issubset(values.SCALARS)
    return list(tree if is_flat else map(_versions_in, tree))


def _copy_of(state: Mapping[str, Any]) -> dict[str, Any]:
    return dict(packing.map_tensors(state, lambda _, tensor: torch.clone(tensor)))
