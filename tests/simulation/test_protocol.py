import pytest

from tests.simulation.world import simulate

# A replaced script ends; a pause comes late; a leaver has the last shard, or is cut off with it.
RARE = [1068, 1452, 1547, 9474]
SEEDS = [*(range(start, start + 100) for start in (0, 100, 200)), RARE]


@pytest.mark.parametrize("seeds", SEEDS, ids=lambda seeds: f"from {seeds[0]}")
def test_no_schedule_loses_a_step_has_two_writers_or_fails_to_end(seeds):
    for seed in seeds:
        try:
            simulate(seed)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")


def test_only_an_error_that_came_before_the_first_step_both_times_ends_the_job(monkeypatch):
    monkeypatch.setattr("tests.simulation.ranks.Rank.error_text", lambda _: "the same")
    assert simulate(5522).faults.count("raise") > 1  # at step 6, and again after starting over
    monkeypatch.setattr("tests.simulation.ranks.Rank.commit", lambda rank, _: rank.raise_error())
    with pytest.raises(AssertionError, match="the same error twice before the first step"):
        simulate(5522)
