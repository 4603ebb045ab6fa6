"""1,000,000 classes: a sharded head in Lockstep's loop, and a replicated one under DDP."""

import itertools
import os
import resource
import shutil
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from benchmarks.launch import torchrun
from tests.harness.jobs import train
from tests.harness.local import Run

CLASSES, FEATURES, BATCH, STEPS = 1_000_000, 128, 48, 8
SCALE, MARGIN = 64, 0.4


def data():
    return TensorDataset(torch.randn(BATCH * STEPS, 32), torch.randint(CLASSES, (BATCH * STEPS,)))


def finished():
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with Path(os.environ["SHARED"], f"rank-{os.environ['RANK']}").open("a") as log:
        log.write(f"{time.monotonic()} {megabytes}\n")


def build(sample_rate):
    import lockstep
    from lockstep.nn import CosFace, ShardedMarginHead

    head = ShardedMarginHead(FEATURES, CLASSES, CosFace(), sample_rate=sample_rate)
    return lockstep.Recipe(
        model=nn.ModuleList([nn.Linear(32, FEATURES), head]),
        train_data=data(),
        loss=lambda model, batch: model[1](model[0](batch[0]), batch[1]),
        on_step=lambda context: finished(),
    )


class Replicated(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(32, FEATURES)
        self.weight = nn.Parameter(torch.randn(CLASSES, FEATURES).mul_(0.01))

    def forward(self, inputs, labels):
        cosines = functional.normalize(self.backbone(inputs)) @ functional.normalize(self.weight).T
        cosines[torch.arange(len(labels)), labels] -= MARGIN
        return functional.cross_entropy(cosines * SCALE, labels)


def usual_loop():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Replicated(), gradient_as_bucket_view=True)
    optimizer, samples = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), data()
    for step in range(STEPS):
        optimizer.zero_grad()
        rows = step * BATCH + torch.arange(dist.get_rank(), BATCH, dist.get_world_size())
        model(*samples[rows]).backward()
        optimizer.step()
        finished()


def sharded(folder, ranks, sample_rate=1.0):
    recipe, params = "benchmarks.sharded_head:build", {"sample_rate": sample_rate}
    settings = train(recipe=recipe, params=params, batchSize=BATCH, steps=STEPS, secondCopy=False)
    Run(
        folder, {"processesPerWorker": ranks, "train": settings}, env={"SHARED": str(folder)}
    ).finish()


def sampled(folder, ranks):
    sharded(folder, ranks, 0.1)


def replicated(folder, ranks):
    with torchrun(folder, ranks, "-m", "benchmarks.sharded_head") as process:
        assert process.wait() == 0


def main(folder):
    for ranks, contender in itertools.product((1, 2, 4), (sharded, sampled, replicated)):
        place = folder / f"{contender.__name__}-{ranks}"
        contender(place, ranks)
        logs = [
            [tuple(map(float, line.split())) for line in path.read_text().splitlines()]
            for path in place.glob("rank-*")
        ]
        steps = [after[0] - before[0] for before, after in itertools.pairwise(logs[0][1:])]
        print(
            f"  {ranks} ranks, {contender.__name__}: {statistics.median(steps):.2f} s a step"
            f" ({min(steps):.2f} to {max(steps):.2f}),"
            f" peak {max(log[-1][1] for log in logs):.0f} MiB",
            flush=True,
        )
        shutil.rmtree(place)


if __name__ == "__main__":
    usual_loop()
