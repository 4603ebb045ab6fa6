"""Streams of the numbers from 0, in each form that Lockstep reads, and a recipe that logs them."""

import itertools
import json
import os
import random
import signal
import tarfile
import time
from io import BytesIO
from pathlib import Path

import torch
from torch.utils.data import IterableDataset, get_worker_info

import lockstep

SHARD_SIZES = [90, 7, 0, 133, 60, 60, 41]
TOTAL = sum(SHARD_SIZES)


class Plain(IterableDataset):
    """It can neither split nor seek, and shuffles with the global generator."""

    def __init__(self, total=TOTAL):
        self.total = total

    def __iter__(self):
        for start in range(0, self.total, 10):
            block = range(start, min(start + 10, self.total))
            yield from random.sample(block, len(block))


class Seeking(IterableDataset):
    """It splits into unequal parts for a DataLoader's workers, and has a state dict."""

    reads = 0

    def __init__(self, total=TOTAL):
        self.total, self.done = total, 0

    def place(self):
        info = get_worker_info()
        return (info.id, info.num_workers) if info else (0, 1)

    def __iter__(self):
        part, parts = self.place()
        start, stop = (self.total * n**2 // parts**2 for n in (part, part + 1))
        while start + self.done < stop:
            self.done += 1
            Seeking.reads += 1
            yield start + self.done - 1

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ByRank(Seeking):
    def place(self):
        return torch.distributed.get_rank(), torch.distributed.get_world_size()


def write_shards(folder, sizes=SHARD_SIZES):
    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        values = list(itertools.islice(numbers, size))
        if values:  # datasets refuses an empty file
            lines = "".join(f'{{"n": {value}}}\n' for value in values)
            (folder / f"{shard:04}.jsonl").write_text(lines)
        with tarfile.open(folder / f"{shard:04}.tar", "w") as archive:
            for value in values:
                member, text = tarfile.TarInfo(f"{value}.cls"), str(value).encode()
                member.size = len(text)
                archive.addfile(member, BytesIO(text))
    return folder


def hugging_face(folder):
    import datasets

    return datasets.load_dataset("json", data_files=f"{folder}/*.jsonl", streaming=True)["train"]


def web(folder, **options):
    import webdataset

    urls = f"{folder}/{{0000..{len(SHARD_SIZES) - 1:04}}}.tar"
    data = webdataset.WebDataset(urls, shardshuffle=False, **options)
    return data.shuffle(20).decode().map(lambda sample: sample["cls"])


KINDS = {
    "plain": lambda _: Plain(),
    "seeking": lambda _: Seeking(),
    "by rank": lambda _: ByRank(),
    "datasets": hugging_face,
    "datasets, shuffled": lambda folder: hugging_face(folder).shuffle(seed=1, buffer_size=30),
    "datasets, cut": lambda folder: hugging_face(folder).take(TOTAL),
    "webdataset": web,
    "webdataset, resampled": lambda folder: web(folder, resampled=True).with_epoch(50),
}


def recipe(data, trained=lambda numbers: None, **fields):
    def loss(model, numbers):
        if model.training:
            trained(numbers.tolist())
        inputs = numbers[:, None].float() / TOTAL
        return {"loss": (model(inputs) - inputs).square().mean(), "mean": numbers.double().mean()}

    def collate(samples):
        return torch.tensor([one["n"] if isinstance(one, dict) else one for one in samples])

    model = fields.pop("model", None) or torch.nn.Linear(1, 1)
    return lockstep.Recipe(model=model, train_data=data, loss=loss, collate=collate, **fields)


def recording(group, data, recipe_fields=None, *, replace_at=(), **fields):
    """Trains to the end on one rank of a group, and returns the samples of each of its steps."""
    from lockstep.training.batches import open_batches
    from lockstep.training.step import Stepper
    from tests.harness.ranks import replaced, state_of

    def build():
        return state_of(lambda: recipe(data, **recipe_fields or {}), **fields)

    def take():
        batch = type(batches).take(batches)
        steps[-1] += batch.data.tolist() if batch.size else []
        return batch

    state, steps = build(), []
    while not state.plan.is_over(state.counters):
        stepper, batches = Stepper(state, group), open_batches(state, group)
        batches.take = take
        while not state.plan.is_over(state.counters):
            steps.append([])
            stepper.step(batches)
            if state.counters.step in replace_at:
                state = replaced(state, build())
                break
        stepper.close()
        batches.close()
    return steps


def by_step(ranks):
    return [sorted(itertools.chain(*step)) for step in zip(*ranks, strict=True)]


def build(kind, folder, log):
    """Logs every forward pass. It dies once at each step that has a file `kill-STEP-RANK`, and
    goes slowly beyond the step in the file `pace`."""
    log, model = Path(log), torch.nn.Linear(1, 1)
    model.register_buffer("step", torch.tensor(1))

    def trained(numbers):
        step, rank, ranks = int(model.step), os.environ["RANK"], os.environ["WORLD_SIZE"]
        with (log / "passes").open("a") as stream:
            stream.write(json.dumps([step, int(ranks), int(rank), numbers]) + "\n")
        if (mark := log / f"kill-{step}-{rank}").exists():
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if (log / "pace").exists() and step > int((log / "pace").read_text() or 0):
            time.sleep(0.3 if step < 50 else 3)  # or a busy machine's resize would miss the epoch

    def on_step(context):
        model.step.fill_(context.step + 1)

    data, validation = KINDS[kind](folder), KINDS[kind](folder)
    return recipe(data, trained, model=model, on_step=on_step, validation_data=validation)


def trained_on(log):
    """The samples of each step's last attempt, and the numbers of ranks that the run has had."""
    steps, sizes = {}, []
    for step, ranks, rank, numbers in map(json.loads, (log / "passes").read_text().splitlines()):
        if step not in steps or steps[step][0] != ranks:
            steps[step] = ranks, {}
        steps[step][1][rank] = numbers
        sizes.append(ranks)
    samples = [n for _, by_rank in steps.values() for numbers in by_rank.values() for n in numbers]
    return samples, [size for size, _ in itertools.groupby(sizes)]
