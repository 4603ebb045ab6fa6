"""Draws training scripts from a pool of users' habits, each with and without Lockstep's calls.

A habit adds lines to the slots of one loop. Whatever it puts in `facts` must come out as under
plain torchrun, as must the weights.
"""

import random
import textwrap
from dataclasses import dataclass

POINTS = ("epoch start", "forward", "backward", "update", "commit", "tail", "epoch end")
STEPS = 24
"""Of each training."""

HABITS = {
    "best loss": {
        "setup": "best, best_step = float('inf'), None",
        "epoch end": """
            with torch.no_grad():
                score = loss_of(model.module, *held_out).item() + (step - 10) ** 2
            if score < best:
                best, best_step = score, step
        """,
        "facts": "best, best_step",
    },
    "counter set after resume": {
        "after resume": "updates = 0",
        "tail": "updates += 1",
        "forward": "inputs = inputs * min(1, (updates + 1) / 20)",
        "facts": "updates",
    },
    "running loss": {
        "setup": "history = []",
        "epoch start": "meter = Meter()",
        "update": "meter.add(loss.item())",
        "epoch end": "history.append({'step': step, 'mean': meter.total / meter.count})",
        "facts": "history",
    },
    "evaluation on one rank": {
        "setup": "tracker = Best()",
        "given": "tracker",
        "tail": """
            if rank == 0 and step % 3 == 0:
                with torch.no_grad():
                    noisy = held_out[0] + torch.randn(8)
                    tracker.offer(loss_of(model.module, noisy, held_out[1]).item(), step)
        """,
        "facts": "vars(tracker)",
    },
    "decay at an epoch's start": {
        "epoch start": """
            for group in optimizer.param_groups:
                group["lr"] *= 0.8
        """
    },
    "scheduler": {
        "setup": "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)",
        "update": "scheduler.step()",
    },
    "scheduler made in mid-run": {
        "setup": "late = None",
        "epoch start": """
            if step == 6:
                late = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.95**n)
        """,
        "update": "late and late.step()",
    },
    "switch": {
        "epoch start": """
            if step == 6:
                data.noise, net[3].p = 0.01, 0.05
        """
    },
    "weights shrunk at an epoch's start": {"epoch start": "net[0].weight.data.mul_(0.9)"},
    "unfreezing": {
        "setup": "late_bias = optimizer.param_groups[0]['params'].pop()",
        "epoch start": """
            if step == 12:
                optimizer.param_groups[0]["params"].append(late_bias)
        """,
    },
    "own generators": {
        "setup": "mixing, masks = np.random.default_rng(rank), torch.Generator().manual_seed(3)",
        "forward": """
            share = float(mixing.beta(0.4, 0.4)) * random.uniform(0.9, 1) + np.random.rand() / 100
            inputs = share * inputs * (torch.rand(8, generator=masks) < 0.9)
        """,
    },
    "moving average": {
        "setup": "average = copy.deepcopy(net)",
        "tail": """
            for mean, weight in zip(average.parameters(), net.parameters()):
                mean.data.lerp_(weight.data, 0.1)
        """,
        "facts": "[p.double().sum().item() for p in average.parameters()]",
    },
    "loss of each sample": {
        "setup": "seen, recent = np.zeros(5000), collections.deque(maxlen=3)",
        "backward": "seen[step * 7 + 1] += loss.item(); recent.append(loss.detach())",
        "facts": "seen.sum().item(), [one.item() for one in recent]",
    },
    "validation by persistent workers": {
        "setup": "checks = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)",
        "epoch end": "assert len(list(checks)) == 2",
    },
}

# Each gives 12 batches to a rank of 2.
LOADERS = {
    "sampler": "DataLoader(data, 4, sampler=sampler)",
    "global shuffle": "DataLoader(data, 4 * size, shuffle=True)",
    "own shuffle": "DataLoader(data, 4 * size, True, generator=torch.Generator().manual_seed(1))",
    "prefetcher": "Prefetcher(DataLoader(data, 4, sampler=sampler))",
    "counting wrapper": "SetsEpoch(DataLoader(data, 4, sampler=DistributedSampler(data)))",
    "stream": "DataLoader(Stream(data), 4 * size)",
    "workers": "DataLoader(data, 4, sampler=sampler, num_workers=2)",
    "persistent workers": """Prefetcher(
        DataLoader(data, 4 * size, shuffle=True, num_workers=1, persistent_workers=True)
    )""",
}
LOOPS = ("epochs", "function", "while", "steps", "endless")

_PROLOGUE = """
import collections, contextlib, copy, json, os, random, signal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def die_at(point, stage, step):
    # Each attempt has one kill, since two at once would leave no survivor.
    attempt = int(os.environ.get("LOCKSTEP_ATTEMPT", 0))
    for kill in json.loads(os.environ.get("KILLS", "[]"))[attempt : attempt + 1]:
        if kill[:2] == [rank, point] and [stage, step] >= kill[2:]:
            open(f"{os.environ['RESULTS']}/killed-{attempt}", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)


def loss_of(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs), labels)


class Points(Dataset):
    def __init__(self, count, noise):
        self.points = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
        self.noise, self.draws = noise, noise > 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + (self.noise * torch.randn(8) if self.draws else 0), point[:3].argmax()


class Stream(IterableDataset):
    def __init__(self, data):
        self.data, self.order = data, random.Random(rank)

    def __iter__(self):
        return map(self.data.__getitem__, self.order.sample(range(len(self.data)), len(self.data)))


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = iter(self.loader)
        ready = next(batches)
        for following in batches:
            yield ready
            ready = following
        yield ready


class SetsEpoch:
    def __init__(self, loader):
        self.loader, self.passes = loader, 0

    def __iter__(self):
        self.loader.sampler.set_epoch(self.passes)
        self.passes += 1
        yield from self.loader


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


class Best:
    loss, step = float("inf"), -1

    def offer(self, loss, step):
        if loss < self.loss:
            self.loss, self.step = loss, step

    def state_dict(self):
        return {"loss": self.loss, "step": self.step}

    def load_state_dict(self, saved):
        vars(self).update(saved)


torch.manual_seed(0)
layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)
net = nn.Sequential(*layers)
model = nn.parallel.DistributedDataParallel(net)
held_out = next(iter(DataLoader(Points(20, 0), 20)))
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(rank)
facts = []
"""

_EPILOGUE = """
weights = {name: value.double().flatten().tolist() for name, value in net.state_dict().items()}
with open(f"{os.environ['RESULTS']}/{NAME}-{rank}.json", "w") as file:
    json.dump({"weights": weights, "facts": facts}, file)
dist.barrier()
"""


@dataclass(frozen=True)
class Script:
    name: str
    habits: tuple
    loader: str = "sampler"
    loop: str = "epochs"
    stages: int = 1
    workers_draw: bool = False

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed)
        habits = tuple(name for name in HABITS if pick.random() < 0.45)
        loader, loop = pick.choice(list(LOADERS)), LOOPS[seed % len(LOOPS)]
        return cls(f"seed-{seed}", habits, loader, loop, pick.choice([1, 1, 2]))

    def kills(self, ranks, count):
        """Each is a rank, a point of a step, a stage, and the first step in which it may come."""
        pick = random.Random(self.name)
        steps = sorted(pick.sample(range(1, STEPS * self.stages - 7), count))
        points = pick.sample(POINTS * (count // len(POINTS) + 1), count)
        return [
            [pick.randrange(ranks), point, step // STEPS, min(step % STEPS, STEPS - 7)]
            for point, step in zip(points, steps, strict=True)
        ]

    def _slot(self, name):
        lines = (HABITS[habit].get(name, "") for habit in self.habits)
        return [line for text in lines for line in textwrap.dedent(text).splitlines() if line]

    def _at(self, point):
        return [f"die_at({point!r}, stage, step)", *self._slot(point)]

    def _step(self, commit, fetch=()):
        """Two passes make one, if `number` counts batches."""
        passes = [
            *fetch,
            *self._at("forward"),
            "(loss := loss_of(model, inputs, labels)).backward()",
        ]
        update = [*self._at("backward"), "optimizer.step()", *self._at("update"), "step += 1"]
        return passes, [
            *update,
            *commit,
            *self._at("commit"),
            "model.zero_grad()",
            *self._at("tail"),
        ]

    def _loop(self, *, plain):
        batches = "loader" if plain else "run.batches(loader)"
        commit = [] if plain else ["run.commit(loss=loss)"]
        start, end = self._at("epoch start"), self._at("epoch end")
        if self.loop in ("steps", "endless"):
            draw = ["inputs, labels = torch.randn(4, 8), torch.randint(3, (4,))"]
            passes, update = self._step(commit, draw)
            body = [
                *_block("if step % 6 == 0:", start),
                *passes,
                *update,
                *_block("if step % 6 == 0:", end),
            ]
            if self.loop == "steps":
                return _block(f"for _ in range({0 if plain else 'run.step'}, {STEPS}):", body)
            return _block("while True:", [*body, *_block(f"if step == {STEPS}:", ["break"])])
        passes, update = self._step(commit)
        header = f"for number, (inputs, labels) in enumerate({batches}, 1):"
        epoch = [
            "sampler.set_epoch(step // 6)",
            *start,
            *_block(header, [*passes, *_block("if number % 2 == 0:", update)]),
            *end,
        ]
        if self.loop == "while":
            return _block(f"while step < {STEPS}:", epoch)
        return _block(f"for epoch in range({0 if plain else 'run.epoch'}, 4):", epoch)

    def text(self, *, plain):
        """`plain` has no Lockstep in it."""
        noise = 0.3 if self.workers_draw or "workers" not in self.loader else 0
        given = ", ".join(["model", "optimizer", *self._slot("given")])
        stage = [
            f"data = Points(48 * size, {noise})",
            "sampler = DistributedSampler(data)",
            *f"loader = {LOADERS[self.loader]}".splitlines(),
            "optimizer, step = torch.optim.Adam(model.parameters(), 0.01), 0",
            *self._slot("setup"),
            *([] if plain else [f"run = lockstep.resume({given})"]),
            *self._slot("after resume"),
            *self._loop(plain=plain),
            *(f"facts.append([{facts}])" for facts in self._slot("facts")),
            "net[4].bias.data.zero_()",
        ]
        if self.loop == "function":
            stage = [*_block("def train(stage):", stage), "", "", "def main():"]
            stage += _indented(_block(f"for stage in range({self.stages}):", ["train(stage)"]))
            stage += ["", "", "main()"]
        else:
            stage = _block(f"for stage in range({self.stages}):", stage)
        imports = "" if plain else "import lockstep\n"
        return "\n".join([f"{imports}{_PROLOGUE}NAME = {self.name!r}", *stage, _EPILOGUE])


def _indented(lines):
    return [f"    {line}" for line in lines]


def _block(header, lines):
    return [header, *_indented(lines)]
