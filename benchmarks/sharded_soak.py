"""20 seeded kills for each way in which a script may shard, with steps of 0.2 s and more."""

import os

from benchmarks.chaos import soak
from tests.harness import chaos
from tests.harness.clients import MORE_PARALLEL, PARALLEL

KILLS, STEP_SECONDS = 20, 0.2


def main(folder):
    seed, wanted = int(os.environ.get("SEED", 1)), os.environ.get("ONLY", "")
    for client in (one for one in PARALLEL + MORE_PARALLEL if wanted in one.command):
        own = folder / f"{client.command} on {client.ranks}".replace(" ", "_")
        soak(own, client, *client.plan(seed, KILLS, STEP_SECONDS), client.env)
        if (redone := chaos.most_redone(own / "faults")) > 1:
            raise SystemExit(f"one kill has cost {redone} finished steps")
