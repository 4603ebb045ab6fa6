"""Seeded jobs of awkward parts, each with a split and a kill, beside a plain PyTorch loop."""

import collections
import contextlib
import itertools

from tests.harness import awkward_jobs
from tests.harness.local import Run

SEEDS = range(100, 140)  # the tests have the first few


def check(seed, folder):
    with contextlib.ExitStack() as stack:
        numbers = itertools.count()

        def start(spec, **options):
            run = Run(folder / str(next(numbers)), spec, **options)
            return stack.enter_context(contextlib.closing(run))

        try:
            return awkward_jobs.check(awkward_jobs.draw(seed), start, folder / "faults")
        except AssertionError as error:
            print(f"  seed {seed}, {awkward_jobs.draw(seed)}: {error}", flush=True)
            return "wrong"


def main(folder):
    outcomes = collections.Counter(check(seed, folder / str(seed)) for seed in SEEDS)
    print(f"  {len(SEEDS)} jobs: {dict(outcomes)}")
    if outcomes["wrong"]:
        raise SystemExit(1)
