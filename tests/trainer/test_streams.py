"""Every sample of a stream is trained on once, at any size and through any replacement."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from lockstep import BadInput
from lockstep.training import evaluation
from lockstep.training.sources.stream import Lane, deal
from tests.harness.ranks import group_of, on_ranks, replaced, state_of, take_steps
from tests.recipes import streams
from tests.recipes.streams import KINDS, TOTAL, Plain, Seeking, by_step, recording

pytestmark = pytest.mark.xdist_group("streams")
FIELDS = {"epochs": 2, "batchSize": 16}


@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(1, 40))
def test_lanes_are_dealt_in_turns_whatever_is_known_of_their_lengths(lengths, size):
    turns = [i for turn in range(12) for i, length in enumerate(lengths) if turn < length][:size]
    shares = [turns.count(index) for index in range(len(lengths))]
    assert deal([Lane(length=length) for length in lengths], size) == shares
    lanes = [Lane()] * len(lengths)
    while short := [i for i, share in enumerate(deal(lanes, size)) if share > lengths[i]]:
        lanes[short[0]] = Lane(length=lengths[short[0]])
    assert deal(lanes, size) == shares


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return streams.write_shards(tmp_path_factory.mktemp("shards"))


def of_each_kind(group, folder):
    fields = FIELDS | {"microBatchSize": 4, "replace_at": (1, 11, 24, 25, 40)}
    found = {}
    for kind, make in KINDS.items():
        state = state_of(lambda m=make: streams.recipe(range(9), validation_data=m(folder)))

        def after_batch(number, has_run_out):
            return number % 3 or not all(group.gather(has_run_out))

        shard = evaluation.score_shard(state, group.rank, group.size, after_batch)
        scores = evaluation.combine(state.recipe, group.gather(shard))
        steps = recording(group, make(folder), **fields)
        Seeking.reads = 0
        if isinstance(data := make(folder), Seeking):
            recording(group, type(data)(10**6), steps=30, batchSize=60)
        found[kind] = steps, scores.samples, scores.metrics["validationMean"], Seeking.reads
    return found


@pytest.fixture(scope="module")
def three(folder):
    return on_ranks(3, of_each_kind, folder)


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_each_sample_once_in_full_batches(three, folder, kind, notices):
    steps = by_step([rank[kind][0] for rank in three])
    assert list(map(len, steps)) == ([16] * 24 + [7]) * 2
    for epoch in steps[:25], steps[25:]:
        assert sorted(itertools.chain(*epoch)) == list(range(TOTAL))
    assert three[0][kind][1:3] == (TOTAL, pytest.approx((TOTAL - 1) / 2))
    if kind in ("seeking", "by rank"):
        assert max(rank[kind][3] for rank in three) < 0.4 * 30 * 60
    else:
        assert by_step([recording(group_of(), KINDS[kind](folder), **FIELDS)]) == steps
        assert kind == "datasets, cut" or steps[:25] != steps[25:]
    assert not any("warning" in notice for notice in notices)


@pytest.mark.parametrize("kind", ["plain", "datasets", "webdataset"])
def test_loader_processes_change_nothing(folder, kind):
    data = KINDS[kind](folder)
    forked = recording(group_of(), data, loaderWorkers=2, replace_at=[12], **FIELDS)
    assert forked == recording(group_of(), data, **FIELDS)


def test_a_short_last_batch_is_dropped_on_request():
    assert list(map(len, recording(group_of(), Plain(40), dropLast=True, **FIELDS))) == [16] * 4


def test_a_source_that_can_seek_is_not_read_again():
    def build():
        return state_of(lambda: streams.recipe(Seeking(10**9)), batchSize=10, steps=10**6)

    take_steps(first := build(), 300)
    Seeking.reads = 0
    take_steps(replaced(first, build()), 1)
    assert Seeking.reads <= 110


class CountsLate(Seeking):
    def __iter__(self):
        while self.done < self.total:
            yield self.done
            self.done += 1


class KeepsAnObject(Seeking):
    def state_dict(self):
        return super().state_dict() | {"generator": random.Random()}


@pytest.mark.parametrize(
    ("kind", "warning"), [(CountsLate, "resumes at another sample"), (KeepsAnObject, "holds more")]
)
def test_a_state_dict_that_does_not_work_costs_time_and_no_sample(kind, warning, notices):
    steps = recording(group_of(), kind(), epochs=1, batchSize=4, replace_at=[20, 50])
    assert list(itertools.chain(*steps)) == list(range(TOTAL))
    assert len(notices) == 1 and warning in notices[0]


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.Random().sample(range(999), 999))


def test_a_stream_that_cannot_be_repeated_says_so(notices):
    recording(group_of(), Unseeded(), steps=1)
    assert "samples may be lost or repeated" in notices[0]


class OwnShare(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(range(self.rank, 99, 2))


def split_already(group):
    with pytest.raises(BadInput, match="build the same whole stream on every rank"):
        recording(group, OwnShare(group.rank), steps=1)


def test_a_stream_that_was_split_by_rank_when_it_was_built_is_refused():
    on_ranks(2, split_already)


def with_empty_shares(group):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    recording(group, Plain(8), {"model": model}, epochs=1, batchSize=6, syncBatchNorm=True)
    return model[1].running_mean


def test_a_rank_with_no_sample_still_joins_synchronised_batch_norm():
    assert on_ranks(3, with_empty_shares)[2] == pytest.approx(with_empty_shares(group_of()))


@pytest.mark.parametrize(
    ("data", "recipe", "fields", "message"),
    [
        (Plain(0), {}, {}, "in epoch 1, Recipe.train_data gives no sample"),
        (Plain(9), {}, {"dropLast": True}, "gives no full batch"),
        (Plain(), {"sampler": range(3)}, {}, "needs indices"),
        (Plain(), {}, {"strategy": {"name": "bmuf"}}, "bmuf strategy: use ddp"),
        (Plain(), {}, {"schedule": {"name": "cosine"}}, "set spec.train.steps"),
        (Plain(), {}, {"schedule": {"warmupEpochs": 1.0}}, "use warmupSteps"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(data, recipe, fields, message):
    with pytest.raises(BadInput, match=message):
        recording(group_of(), data, recipe, **FIELDS | fields)


def test_a_resumed_run_needs_the_shards_that_it_began_with(folder, tmp_path):
    def build(where):
        return state_of(lambda: streams.recipe(streams.hugging_face(where)))

    take_steps(first := build(folder), 1)
    with pytest.raises(BadInput, match="have 2 shards here, and had 6"):
        replaced(first, build(streams.write_shards(tmp_path, [5, 5])))
