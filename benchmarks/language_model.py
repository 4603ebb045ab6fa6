"""Full fine-tuning of distilgpt2 on 2 ranks, beside the Hugging Face Trainer under torchrun.

Both get the same batches of 8 documents, and count the tokens that have a loss. With packing a
batch is 2 rows of up to 256 tokens, which is about as many tokens.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.launch import environment, spread, torchrun
from tests.harness import language
from tests.harness.jobs import train
from tests.harness.local import Run

STEPS, WARM_UP, BATCH, ROUNDS, LR = 15, 3, 8, 3, 5e-5
TEXTS = language.documents(STEPS * BATCH, most_sentences=12)
BATCHES = [
    [TEXTS[i] for i in row]
    for row in np.random.default_rng([0, 0]).permutation(len(TEXTS)).reshape(STEPS, BATCH)
]


def note(tokens=0):
    with Path(os.environ["SHARED"], "log.jsonl").open("a") as log:
        log.write(json.dumps([int(os.environ["RANK"]), time.monotonic(), tokens]) + "\n")


def rate(folder):
    """From the end of the last warm-up step on rank 0 to the end of the last step."""
    entries = list(map(json.loads, (folder / "log.jsonl").read_text().splitlines()))
    ends = [at for rank, at, tokens in entries if rank == 0 and not tokens]
    counts = ([n for rank, _, n in entries if rank == r and n][WARM_UP:STEPS] for r in (0, 1))
    return sum(map(sum, counts)) / (ends[STEPS - 1] - ends[WARM_UP - 1])


def build(**params):
    from lockstep.recipes import language_model

    recipe = language_model.build(**params)
    loss = recipe.loss
    recipe.loss = lambda model, batch: note(len(batch["targets"])) or loss(model, batch)
    recipe.on_step, recipe.on_end = lambda _: note(), None
    return recipe


def trainer(model):
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            note()

    halves = [half for batch in BATCHES for half in (batch[: BATCH // 2], batch[BATCH // 2 :])]
    # As its documentation advises for a model that uses all of its parameters.
    tuned = {"ddp_find_unused_parameters": False, "optim": "adamw_torch_fused"}
    peer = language.trainer_for(model, halves, os.environ["SHARED"], LR, [Timer()], **tuned)
    step = peer.training_step

    def counted(model, batch, *rest):
        note(int((batch["labels"] != -100).sum()))
        return step(model, batch, *rest)

    peer.training_step = counted
    peer.train()


def theirs(folder, model):
    with torchrun(folder, 2, "-m", __name__, model) as process:
        assert process.wait() == 0
    return rate(folder)


def ours(folder, model, *, packing):
    folder.mkdir()
    data = language.write_lines(
        folder / "a.jsonl", [{"text": text} for text in TEXTS * (1 + packing)]
    )
    params = {"model": model, "data": data, "validation_fraction": 0, "max_length": 256}
    settings = train(
        recipe=f"{__name__}:build",
        params=params | {"packing": packing},
        steps=STEPS,
        batchSize=2 if packing else BATCH,
        optimizer={"name": "adamw", "lr": LR, "weightDecay": 0},
        clipGradNorm=1,
    )
    spec = {"processesPerWorker": 2, "train": settings}
    with contextlib.closing(Run(folder, spec, env=environment(folder))) as run:
        run.finish(timeout=1800)
    shutil.rmtree(run.output)
    return rate(folder)


def main(folder):
    model, rates = language.without_dropout(folder / "model"), []
    for n in range(ROUNDS):
        peer = theirs(folder / f"trainer-{n}", model)
        own = [ours(folder / f"{p}-{n}", model, packing=p) for p in (False, True)]
        rates.append([peer, *own])
    peer, *own = np.array(rates).T
    print(f"  Trainer: {spread(peer, '.0f')} tokens/s")
    for name, values in zip(("Lockstep", "with packing"), own, strict=True):
        print(f"  {name}: {spread(values, '.0f')} tokens/s, {spread(values / peer)} times as many")


if __name__ == "__main__":
    trainer(sys.argv[1])
