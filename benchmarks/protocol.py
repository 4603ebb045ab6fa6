"""10,000 seeded schedules of faults against the agents' state machines, with no processes."""

import collections
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import simulate

SCHEDULES = 10_000


def _run(seed):
    try:
        return simulate(seed).operator.outcome.ledger.recoveries_by_way
    except AssertionError as error:
        return f"seed {seed}: {error}"


def main(folder):
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(_run, range(SCHEDULES), chunksize=100))
    broken = [result for result in results if isinstance(result, str)]
    ways = sum(
        (collections.Counter(r) for r in results if isinstance(r, dict)), collections.Counter()
    )
    print(f"  {len(broken)} of {SCHEDULES:,} broke a promise; recoveries: {dict(ways)}")
    if broken:
        raise SystemExit("\n".join(broken))
