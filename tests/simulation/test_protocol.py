import pytest

from tests.simulation.world import simulate

RARE = [1068, 1452, 1547]  # a replaced script ends; a late pause; a leaver with the last shard
SEEDS = [*(range(start, start + 100) for start in (0, 100, 200)), RARE]


@pytest.mark.parametrize("seeds", SEEDS, ids=lambda seeds: f"from {seeds[0]}")
def test_no_schedule_loses_a_step_has_two_writers_or_fails_to_end(seeds):
    for seed in seeds:
        try:
            simulate(seed)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
