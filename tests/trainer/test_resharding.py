"""Chunks of any mesh, put together on any other."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.collectives.place import Place
from lockstep.state import resharding
from lockstep.state.layouts import Sharded, Sharding


class Shard(torch.Tensor):
    """Has the whole tensor's shape, as a DTensor does."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Mesh(Sharding):
    is_chunked = True

    def __init__(self, sizes, cuts):
        self._cuts = cuts
        self.coordinates_of_parts = [
            list(map(Place, index, sizes)) for index in itertools.product(*map(range, sizes))
        ]
        self.places = [Place(n, len(self.coordinates_of_parts)) for n in range(sizes[0] * sizes[1])]

    def total(self, tensor):
        return len(tensor)

    def cuts(self, name, shape):
        return self._cuts

    def coordinates(self, place):
        return self.coordinates_of_parts[place.rank]

    def local(self, whole, place):
        """By torch's own `chunk`."""
        for dimension, axis in self._cuts:
            index, count = self.coordinates(place)[axis]
            chunks = whole.chunk(count, dimension) if whole.shape[dimension] else ()
            whole = chunks[index] if index < len(chunks) else whole.narrow(dimension, 0, 0)
        return whole


@st.composite
def meshes(draw):
    axes = draw(st.lists(st.integers(0, 1), unique=True))
    cuts = tuple((draw(st.integers(0, 1)), axis) for axis in axes)
    return Mesh([draw(st.integers(1, 3)) for _ in range(2)], cuts)


@given(st.integers(1, 7), st.integers(1, 7), meshes(), meshes())
def test_each_rank_gets_its_chunk_and_reads_one_part_on_the_same_mesh(rows, columns, old, new):
    whole, shares = torch.arange(rows * columns).view(rows, columns), []
    for place in old.places:
        shard = whole.as_subclass(Shard)
        shard._local_tensor = old.local(whole, place)
        shares.append(resharding.split({"weight": shard}, {"weight": Sharded(old)}, place))

    def read(part, _=None):
        parts.add(part)
        return shares[part].own

    for mesh in (old, new):
        for place in mesh.places:
            parts = set()
            with torch.device("meta"):  # as after `set_default_device("cuda")`
                found = resharding.join(shares[0].common, {"weight": Sharded(mesh)}, place, read)
            assert found["weight"].equal(mesh.local(whole, place))
            assert mesh is new or parts <= {place.rank}
