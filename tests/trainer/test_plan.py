import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lockstep.training.plan import Plan
from lockstep_api.train import Train
from tests.harness.jobs import train

SIZES = st.integers(1, 40)


@given(
    samples=SIZES,
    batch=SIZES,
    micro=st.none() | SIZES,
    ranks=st.integers(1, 9),
    epoch=st.integers(0, 3),
)
def test_an_epoch_takes_each_sample_once_in_an_order_that_no_size_changes(
    samples, batch, micro, ranks, epoch
):
    plan = Plan(Train.model_validate(train(batchSize=batch, microBatchSize=micro)), samples)
    taken = []
    for step in range(epoch * plan.steps_per_epoch + 1, (epoch + 1) * plan.steps_per_epoch + 1):
        by_pass = list(zip(*(plan.shards(step, rank, ranks) for rank in range(ranks)), strict=True))
        assert all(len(shards[0]) for shards in by_pass)
        assert all(len(shard) <= (micro or batch) for shards in by_pass for shard in shards)
        assert (
            np.concatenate([s for shards in by_pass for s in shards]).tolist()
            == plan.batch(step).tolist()
        )
        taken += plan.batch(step).tolist()
    assert sorted(taken) == list(range(samples))


def test_a_short_last_batch_is_dropped_only_on_request():
    kept, dropped = (
        Plan(Train.model_validate(train(epochs=2, dropLast=d)), 130) for d in (False, True)
    )
    assert [kept.size_of(step) for step in range(1, kept.total_steps + 1)] == [64, 64, 2] * 2
    assert [dropped.size_of(step) for step in range(1, dropped.total_steps + 1)] == [64] * 4
