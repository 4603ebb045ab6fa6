"""Whatever a model is made of, a run with a kill is right, or fails and names the cause."""

import pytest

from tests.harness import awkward_jobs
from tests.recipes.parts import PARTS

SEEDS = range(12)
SOAK = pytest.mark.soak


@pytest.mark.parametrize("seed", [*SEEDS[:6], *(pytest.param(n, marks=SOAK) for n in SEEDS[6:])])
def test_a_drawn_job_is_right_or_names_the_cause(start, tmp_path, seed):
    awkward_jobs.check(awkward_jobs.draw(seed), start, tmp_path / "faults")


def test_the_seeds_cover_every_part_and_both_ways_to_recover():
    jobs = [awkward_jobs.draw(seed) for seed in SEEDS]
    assert {name for job in jobs for name in job.parts} == PARTS.keys()
    assert {job.recovery for job in jobs if job.ranks > 1} == {"inPlace", "handover"}
