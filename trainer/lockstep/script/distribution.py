"""Finds how a script's models and optimizers are spread over its ranks.

Nothing is taken to be alike on two ranks unless their checksums agree. An item that differs, as a
pipeline stage does, is opaque: each rank keeps its own. Ranks whose own items all agree are
replicas, and so each other's copies. Where no wrapper keeps weights alike, a few values of each are
compared at every step, since ranks that began alike may part later.
"""

import contextlib
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lockstep.collectives.place import Guard, Place
from lockstep.notices import notice
from lockstep.script import peers
from lockstep.script.items import OWN_PART, Constant, Item, Model, Optimizer, Tree, sample
from lockstep.state import fingerprint, packing
from lockstep.state.dtensors import DTensorSharding
from lockstep.state.layouts import Opaque, Sharded
from lockstep.state.registry import Registry
from lockstep.state.resharding import PART_OF_RANK

Checksums = Mapping[str, int]
"""By a key that is the same on the ranks that should hold the same."""


def _conflict(tables: Sequence[Checksums]) -> bool:
    first: dict[str, int] = {}
    return any(first.setdefault(key, one) != one for table in tables for key, one in table.items())


def _numbered(keys: Sequence[Any]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(json.dumps(key), len(numbers)) for key in keys]


class Distribution:
    """Sets the layouts in one training's registry. They only ever go from alike to different."""

    def __init__(self, items: Mapping[str, Item], registry: Registry) -> None:
        self._items = items
        self._registry = registry
        self._models = {name: one for name, one in items.items() if isinstance(one, Model)}
        views = {name: one.sharded for name, one in self._models.items() if one.sharded}
        self._sharding = DTensorSharding(views, self._weight_of)
        self._has_dtensors = bool(views)
        self._opaque: set[str] | None = None
        """The names of all ranks' opaque items."""
        self._sampled: dict[str, list[Tensor]] = {}
        self.needs_watching = False
        """Whether some weights are kept alike by nothing that Lockstep knows of."""
        for name in items if views else ():
            registry.set_layout(name, Sharded(self._sharding))

    def _weight_of(self, path: str) -> Tensor | None:
        name, _, number = [*path.split("/"), "", ""][:3]
        if isinstance(item := self._items.get(name), Optimizer) and number.isdigit():
            return next(iter(item.parameters[int(number) :]), None)
        return None

    def _tensors(self, name: str) -> dict[str, Tensor]:
        """Of a small item only the DTensors, since the rest is among the rank's own state."""
        item = self._items[name]
        if isinstance(item, Model | Optimizer):
            leaves = fingerprint.leaves(item.replicated(), name)
            return {path: t for path, t in leaves if isinstance(t, Tensor) and not is_lazy(t)}
        leaves = fingerprint.leaves(item.target.state_dict() if self._has_dtensors else {}, name)
        return {path: one for path, one in leaves if packing.is_dtensor(one)}

    def _by_key(self, name: str, tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        found = defaultdict(list)
        for tensor in tensors.values():
            is_chunk = packing.is_dtensor(tensor) and name not in (self._opaque or ())
            found[f"{name} {self._sharding.chunk_key(tensor) if is_chunk else ''}"].append(tensor)
        return found

    def _describe(self, name: str, *, by_value: bool) -> Tree:
        item, tensors = self._items[name], self._tensors(name)
        forms = [
            (path, tuple(one.shape), one.dtype, one.requires_grad, getattr(one, "placements", ()))
            for path, one in tensors.items()
        ]
        dtensors = [(path, one) for path, one in tensors.items() if packing.is_dtensor(one)]
        groups = self._by_key(name, tensors).items() if by_value else ()
        is_large = isinstance(item, Model | Optimizer)
        small = (
            () if is_large or not by_value else fingerprint.leaves(Item.state_of(item.target), name)
        )
        return {
            "form": fingerprint.of_value(forms),
            "sums": {k: fingerprint.of_value(fingerprint.of_tensors(some)) for k, some in groups},
            "small": fingerprint.of_value([one for one in small if one[0] not in tensors]),
            "isOpaque": item.is_opaque or not all(self._sharding.is_known(*o) for o in dtensors),
            # Once anything is opaque, so are chunks, and an optimizer with no state to tell by.
            "follows": bool(dtensors) or (isinstance(item, Optimizer) and not tensors),
            "isOwn": item.is_opaque and isinstance(item, Optimizer),
            "isKeptAlike": getattr(item, "is_kept_alike", None),
        }

    def find(
        self,
        *,
        by_value: bool,
        saved: Tree | None = None,
        around_change: Guard = contextlib.nullcontext,
    ) -> None:
        """All ranks call it. Unless `by_value`, it goes by names and shapes, and by how the
        `saved` state was spread."""
        by_value &= peers.size() > 1
        mine = {name: self._describe(name, by_value=by_value) for name in self._items}
        if saved and PART_OF_RANK in (parts := saved.get("parts", {})):
            for name in mine.keys() - (saved.keys() - set(parts["perRank"])):
                mine[name]["isOpaque"] = True
        said, coordinates = zip(
            *peers.gather([mine, self._sharding.coordinates(Place())]), strict=True
        )
        opaque = self._find_opaque(said)
        self.needs_watching = any(d["isKeptAlike"] is False for one in said for d in one.values())
        if opaque is None:
            parts_now = _numbered(coordinates) if self._has_dtensors else None
        else:
            parts_now = self._parts(said, opaque, by_value=by_value)
        if (opaque, parts_now) != (self._opaque, self._sharding.part_of_each_rank):
            with around_change():
                self._apply(opaque, parts_now, coordinates)
        self._choose_samples(said)

    def _find_opaque(self, said: Sequence[Tree]) -> set[str] | None:
        """None if all is replicated, or is in known chunks."""
        names = list(dict.fromkeys(name for one in said for name in one))
        declared, uneven, differing, follow = set(), set(), set(), set()
        for name in names:
            every = [one[name] for one in said if name in one]
            if name in (self._opaque or ()) or any(one["isOpaque"] for one in every):
                declared.add(name)
            elif len(every) < len(said) or len({one["form"] for one in every}) > 1:
                uneven.add(name)
            elif _conflict([one["sums"] for one in every]):
                differing.add(name)
            elif every[0]["follows"] or len({one["small"] for one in every}) > 1:
                follow.add(name)
        # What a wrapper should have kept alike is for the replica check to judge.
        is_faulty = any(said[0][name]["isKeptAlike"] for name in differing)
        found = uneven if is_faulty else uneven | differing
        if found and not declared and peers.rank() == 0:
            notice(f"{', '.join(sorted(found))}: each rank has its own, so each rank's is kept")
        return declared | found | follow if declared or found else None

    def _parts(self, said: Sequence[Tree], opaque: set[str], *, by_value: bool) -> list[int]:
        """Shares of an optimizer can be alike by chance, as LoRA's zero moments are at first."""
        own = [{name: one[name] for name in sorted(opaque) if name in one} for one in said]
        is_unsure = any(described["isOwn"] for one in own for described in one.values())
        return list(range(len(said))) if is_unsure or not by_value else _numbered(own)

    def _apply(
        self, opaque: set[str] | None, parts: list[int] | None, coordinates: Sequence[Any]
    ) -> None:
        self._opaque = opaque
        self._sharding.part_of_each_rank = parts
        if opaque is None:
            by_part = dict(zip(parts or (), coordinates, strict=True))
            self._sharding.coordinates_of_parts = list(by_part.values())
            return
        layout = Opaque(self._sharding)
        self._registry.add(OWN_PART, Constant({}), layout)  # a rank may have no other
        for name in opaque & self._items.keys():
            self._registry.set_layout(name, layout)

    # At every step.

    def _choose_samples(self, said: Sequence[Tree]) -> None:
        """The weights of which another rank is taken to hold a copy."""
        self._sampled = {}
        parts, me = self._sharding.part_of_each_rank or [], peers.rank()
        others = [one for rank, one in enumerate(said) if rank != me]
        for name, model in self._models.items():
            if model.is_kept_alike:
                continue
            if name in (self._opaque or ()):
                if parts.count(parts[me]) > 1:
                    self._sampled[f"{name} {parts[me]}"] = list(model.weights.values())
                continue
            for key, weights in self._by_key(name, self._tensors(name)).items():
                if any(key in one[name]["sums"] for one in others):
                    self._sampled[key] = weights

    def samples(self) -> Checksums:
        def checksum(weights: list[Tensor]) -> int:
            some = [sample(one).float() for one in weights if one.device == weights[0].device]
            return zlib.crc32(packing.raw_bytes(torch.cat(some)))

        return {key: checksum(weights) for key, weights in self._sampled.items() if weights}

    @staticmethod
    def have_parted(samples: Sequence[Checksums]) -> bool:
        """Takes every rank's."""
        return _conflict(samples)
