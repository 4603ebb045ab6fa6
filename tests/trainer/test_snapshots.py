"""The one format of a state, and its way between ranks and agents."""

import contextlib
import dataclasses
import os
import socket
from collections import Counter
from threading import Barrier, Event

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.agent.snapshot_cache import SnapshotCache
from lockstep.errors import TransferFailed
from lockstep.protocol import pieces, transport
from lockstep.protocol.archive import Archive
from lockstep.protocol.rank_messages import Start, Written
from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.protocol.wire import Wire
from lockstep.recovery import holders
from lockstep.state import formats, packing
from lockstep.state.stored import StoredState
from tests.harness.local import same_bits
from tests.harness.snapshots import file_of, new_file, opened

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these states take many pieces, threads and connections."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2**18)


DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64
tensors = st.builds(
    lambda shape, dtype, flips: (
        (t := torch.randn(shape).to(dtype)).permute(
            *(reversed(range(t.dim())) if flips else range(t.dim()))
        )
        if shape
        else torch.randn(()).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)
trees = st.recursive(
    tensors | st.integers(0, 9) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


@given(trees)
def test_any_state_comes_back_as_it_was(tree):
    def plain(state):
        return packing.map_tensors(state, lambda _, t: (t.dtype, t.shape, t.tolist()))

    with torch.device("meta"):  # as after `set_default_device("cuda")`
        read = opened(file_of({"x": tree})).read()
    assert plain(read) == plain({"x": tree})


def test_a_tied_tensor_is_stored_once_and_found_under_either_name():
    tied = torch.randn(512, 512)
    state = {"a": tied, "b": tied.detach(), "rows": tied[:2], "same": tied.clone()}
    file = file_of(state)
    assert file.size // tied.nbytes == 2
    assert same_bits(read := opened(file).read(), state) and read["a"] is read["b"]
    only_b = opened(file).read("b".__eq__)
    assert only_b["b"].equal(tied) and only_b["same"].is_meta


def test_per_rank_items_that_are_now_replicated_take_the_first_ranks_values():
    common = file_of({"parts": {"ranks": 2, "perRank": ["model"]}})
    parts = [Archive.of(file_of({"model": torch.tensor(rank)})) for rank in range(2)]
    stored = StoredState(Archive.of(common), parts.__getitem__, None)
    assert stored.read_common(None, is_per_rank=False)[0]["model"] == 0


def held_by(cache, state, id="a", step=5):
    file = file_of(state)
    return cache.add(Snapshot(id, StateVersion(step, False, 1), file.size), file)


def read(snapshot):
    with transport.opened(snapshot) as archive:
        return formats.open_state(archive).read()


@pytest.fixture
def caches():
    return [SnapshotCache("127.0.0.1", new_file, lambda: None) for _ in range(2)]


def test_a_worker_fetches_a_snapshot_once_for_all_its_ranks(caches, monkeypatch):
    state, pull, pulls = {"w": torch.rand(2**20)}, transport.pull, []
    monkeypatch.setattr(transport, "pull", lambda *a: pulls.append(1) or pull(*a))
    theirs = held_by(caches[0], state)
    (own,) = {one.result() for one in [caches[1].fetch(theirs) for _ in range(4)]}
    caches[0].drop(lambda _: True)
    assert pulls == [1] and same_bits(read(own), state) and caches[1].held == [own]
    with pytest.raises(TransferFailed):
        read(theirs)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_rank_reads_a_snapshot_while_it_arrives(caches, monkeypatch, breaks):
    state, pull, go_on = {name: torch.rand(2**20) for name in "ab"}, transport.pull, Event()

    def stalling(snapshot, file, ranges, on_range, on_progress):
        early = [one for one in ranges if one == ranges[0] or one[0] < 5 * 2**20]
        pull(snapshot, file, early, on_range, on_progress)
        if go_on.wait(60) and breaks:
            raise TransferFailed
        pull(snapshot, file, sorted({*ranges} - {*early}), on_range, on_progress)

    monkeypatch.setattr(transport, "pull", stalling)
    theirs = held_by(caches[0], state)
    assert caches[1].fetch(theirs, waits=False).result() == theirs
    caches[1].fetch(theirs)
    own = caches[1].fetch(theirs, waits=False).result()
    assert own.endpoint == caches[1].endpoint
    with transport.opened(own, is_relayed=True) as archive:
        stored = formats.open_state(archive)
        assert stored.read(lambda name: name == "a")["a"].equal(state["a"])
        assert caches[1].held == []
        go_on.set()
        with pytest.raises(TransferFailed) if breaks else contextlib.nullcontext():
            assert same_bits(stored.read(), state)


def test_receivers_serve_others_and_do_without_a_relay_that_fails(monkeypatch):
    source, *receivers = [SnapshotCache("127.0.0.1", new_file, lambda: None) for _ in range(9)]
    state, pull, pulled = {"w": torch.rand(2**20)}, transport.pull, []
    monkeypatch.setattr(transport, "pull", lambda *a: pulled.append(a[0].endpoint) or pull(*a))
    theirs = held_by(source, state)
    copies = [one.result() for one in [cache.fetch(theirs) for cache in receivers[:7]]]
    assert all(same_bits(read(copy), state) for copy in copies)
    assert len(pulled) == 7 and max(map(pulled.count, pulled)) == 2

    for cache in receivers[:7]:
        cache.drop(lambda _: True)
    assert same_bits(read(receivers[7].fetch(theirs).result()), state)
    assert pulled[-2] != pulled[-1] == source.endpoint


def test_a_large_range_comes_over_several_connections(caches, monkeypatch):
    state, connect, connections = {"w": torch.rand(2**22)}, transport._connect, []
    monkeypatch.setattr(transport, "_connect", lambda to: connections.append(to) or connect(to))
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    send, all_four = transport.send_range, Barrier(4)

    def send_together(connection, file, offset, count):
        if count == pieces.PIECE_BYTES and offset < 5 * count and len(met) < 4:
            met.append(offset)
            all_four.wait(60)
        send(connection, file, offset, count)

    met = []
    monkeypatch.setattr(transport, "send_range", send_together)
    assert same_bits(read(held_by(caches[0], state)), state) and len(connections) == 4


def test_a_stranger_can_neither_read_nor_plant_a_snapshot(caches):
    snapshot, caches[1].round = held_by(caches[0], {"w": torch.ones(1)}), (1, 0)
    with pytest.raises(TransferFailed):
        read(dataclasses.replace(snapshot, endpoint=snapshot.endpoint._replace(token="guess")))
    with pytest.raises(TransferFailed):
        caches[0].replicate("a", caches[1].endpoint._replace(token="guess"))
    assert caches[1].held == []


def test_a_second_copy_replaces_its_slot_until_its_round_is_over(caches):
    owner, holder = caches
    holder.round = 1, 0
    for step, size in ((5, 1000), (7, 3)):
        held_by(owner, {"w": torch.full([size], step)}, step=step)
        owner.replicate("a", holder.endpoint)
    holder.round = None
    held_by(owner, {"w": torch.ones(1)}, step=9)
    with pytest.raises(TransferFailed):
        owner.replicate("a", holder.endpoint)
    (copy,) = holder.held
    assert (copy.version.step, copy.is_primary, read(copy)["w"].tolist()) == (7, False, [7] * 3)


def test_messages_keep_their_types_and_their_files():
    snapshot = Snapshot("a", StateVersion(5, True, 1), 10)
    sent = [Start(1, 1, 0, 1, state=snapshot), Written(snapshot)]
    ours, theirs = socket.socketpair()
    with ours:
        Wire(ours).send(sent[0])
        Wire(ours).send(sent[1], file_of({"w": torch.ones(2)}))
    with theirs:
        (start, none), (written, file) = Wire(theirs).messages()
    assert [start, written] == sent and start.state.version.phase
    assert none is None and opened(file).read()["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("nodes", "workers", "shards", "expected"),
    [
        ("a", "0", 1, {}),
        ("aaa", "000", 3, {}),  # their one agent has each copy already
        ("aaaa", "0011", 4, {0: 2, 1: 3, 2: 0, 3: 1}),
        ("abab", "0123", 4, {0: 1, 1: 0, 2: 3, 3: 2}),
        ("aab", "012", 3, {0: 2, 1: 2, 2: 0}),
        ("aaab", "0123", 4, {0: 3, 1: 3, 2: 0, 3: 0}),  # two copies at most
        ("aabb", "0011", 2, {}),  # each shard has a replica on the other node
        ("abab", "0123", 2, {0: 1, 1: 0}),
    ],
)
def test_a_copy_is_as_far_from_its_owner_as_can_be(nodes, workers, shards, expected):
    places = enumerate(zip(nodes, workers, strict=True))
    assert holders.choose([holders.Location(*place, n % shards) for n, place in places]) == expected


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=8))
def test_holders_are_in_other_workers_and_on_other_nodes_if_those_have_room(workers):
    places = [(node, index) for index, (node, count) in enumerate(workers) for _ in range(count)]
    ranks = [holders.Location(*place, shard) for shard, place in enumerate(places)]
    chosen = holders.choose(ranks)
    assert all(ranks[owner].worker != ranks[holder].worker for owner, holder in chosen.items())
    assert max(Counter(chosen.values()).values(), default=0) <= holders.MAX_COPIES
    largest = max(Counter(one.node for one in ranks).values())
    if largest <= holders.MAX_COPIES * (len(ranks) - largest):
        assert all(ranks[chosen[rank]].node != one.node for rank, one in enumerate(ranks))
