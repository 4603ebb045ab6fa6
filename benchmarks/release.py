"""This checkout beside the commit in $RELEASE: the examples' weights, throughput and recovery."""

import contextlib
import itertools
import os
import subprocess
from collections import defaultdict
from statistics import median

from benchmarks import contenders, loops, throughput
from benchmarks.launch import spread
from tests.harness.jobs import load_job
from tests.harness.local import Run, python_path, same_bits
from tests.harness.tools import ROOT

EXAMPLES = (
    *("digits", "bmuf", "binary", "embedding", "relation", "dense", "generative"),
    *("own-recipe",),
)
ROUNDS, KILLS = 25, 5
ORDER = "old", "new", "new", "old"  # so that a drift in the machine's speed cancels out


def compare_weights(folder, sides):
    for name in EXAMPLES:
        job = load_job(str(ROOT / f"manifests/examples/{name}.yaml"))
        spec = job.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
        old, new = (
            Run(folder / name / side, spec, env=env).finish().weights()
            for side, env in sides.items()
        )
        print(
            f"  {name}: {'the same bits' if same_bits(old, new) else 'OTHER WEIGHTS'}", flush=True
        )


def compare_throughput(folder, sides):
    os.environ["IMAGES"] = str(folder / "images")
    throughput.write_images(folder / "images")
    for name, workload in loops.WORKLOADS.items():
        with contextlib.ExitStack() as stack:
            jobs, pairs = [], []
            for number, side in enumerate(ORDER):
                (place := folder / f"{name}-{number}").mkdir()
                loops.clock(place, "w+")
                process = stack.enter_context(throughput.lockstep(place, name, sides[side]))
                jobs.append(throughput.Contender(process, place, workload.batch))
                for job in jobs:  # so that no pause is long enough to be a fault
                    job.take_turn()
            for _ in range(ROUNDS):
                old, new, second_new, second_old = (job.take_turn() for job in jobs)
                pairs += [(new, old), (second_new, second_old)]
        print(f"  {name}: {throughput.ratio_of(pairs)} of the release's rate", flush=True)


def compare_recovery(folder, sides):
    for megabytes, way in itertools.product((3, 300), ("live", "handover")):
        times = defaultdict(list)
        for number, side in enumerate(ORDER):
            place = folder / f"{megabytes}-{way}-{number}"
            with contenders.lockstep(place, megabytes, way, sides[side]):
                for kill in range(KILLS):
                    contenders.wait_for_steps(place, 3)
                    times[side].append(contenders.kill_a_rank(place, kill))
        ratio = median(times["new"]) / median(times["old"])
        print(
            f"  {megabytes} MB, {way}: {spread(times['new'])} s,"
            f" {ratio:.2f} of the release's {spread(times['old'])} s",
            flush=True,
        )


def main(folder):
    (tree := folder / "release").mkdir()
    commit = os.environ.get("RELEASE", "eaccb92")
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    sides = {"old": {"PYTHONPATH": python_path(root=tree)}, "new": {}}
    for compare in (compare_weights, compare_throughput, compare_recovery):
        compare(folder, sides)
