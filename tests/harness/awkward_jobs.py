"""Seeded jobs of awkward parts, each with a split and a kill, and what a run must satisfy."""

import random
from typing import NamedTuple

from tests.harness import chaos, plain
from tests.harness.jobs import train
from tests.recipes import parts

STEPS, BATCH = 8, 6


class Draw(NamedTuple):
    parts: list[str]
    ranks: int
    micro_batch: int | None
    recovery: str
    kill: dict


def draw(seed):
    """Consecutive seeds take turns at the parts that decide what a run is compared with."""
    generator = random.Random(seed)
    special = sorted(parts.DEPEND_ON_THE_SPLIT | parts.REFUSED.keys())
    chosen = generator.sample([name for name in parts.PARTS if name not in special], 6)
    chosen += [special[seed // 2 % len(special)]] * (seed % 2)
    if "ema" in chosen:  # in plain torch too, AveragedModel fails on these buffers
        chosen = [name for name in chosen if name not in ("late_buffer", "sparse_buffer")]
    ranks = generator.choice([1, 2, 2, 3, 3, 4])
    kill = {
        "step": generator.randrange(1, STEPS - 2),
        "when": generator.choice(["forward", "backward", "commit"]),
        "how": "kill",
        "rank": generator.randrange(ranks),
    }
    micro_batch, recovery = (
        generator.choice([None, 1, 2]),
        generator.choice(["inPlace", "handover"]),
    )
    if (ranks, micro_batch, kill["rank"]) == (4, 1, 3):
        kill["when"] = "commit"  # each pass has 3 samples, so this rank never runs the model
    return Draw(chosen, ranks, micro_batch, recovery, kill)


def check(job, start, folder):
    """Returns what the run was compared with."""
    settings = train(
        recipe="tests.recipes.parts:build",
        params={"parts": job.parts},
        steps=STEPS,
        batchSize=BATCH,
        microBatchSize=job.micro_batch,
        recovery=job.recovery,
        checkpoint={"everySteps": 3},
    )
    spec = {"processesPerWorker": job.ranks, "train": settings}
    run = start(spec, env=chaos.arm(folder, [job.kill]))
    if causes := [parts.REFUSED[name] for name in job.parts if name in parts.REFUSED]:
        assert causes[0] in run.finish(2).log and "Traceback" not in run.log
        return "a refusal"

    assert run.finish().status["failures"] == chaos.fired(folder) == 1, run.log
    assert job.ranks == 1 or "resuming" not in run.log
    assert "warning" not in run.log, run.log
    loss = run.status["progress"]["validationLoss"]
    if parts.DEPEND_ON_THE_SPLIT.intersection(job.parts):
        uninterrupted = start(spec).finish()
        plain.assert_close(run.weights(), uninterrupted.weights(), atol=0)
        assert loss == uninterrupted.status["progress"]["validationLoss"]
        return "an uninterrupted run"
    recipe, _ = plain.plain_loop(lambda: parts.build(job.parts), STEPS, BATCH)
    plain.assert_close(run.weights(), plain.exported(recipe))
    assert abs(loss - plain.validation_loss(recipe)) < 2e-5
    return "a plain loop"
