"""One transformer for both sides: a Lockstep recipe, and as a script a stock FSDP2 or DDP loop."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

BATCH, LENGTH, VOCABULARY, WIDTH = 8, 32, 1000, 256
SHARED = Path(os.environ.get("SHARED", "."))


class Transformer(nn.Module):
    def __init__(self, megabytes):
        super().__init__()
        layers = max(1, round(megabytes * 1e6 / (4 * 12 * WIDTH**2)))
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def data():
    return TensorDataset(torch.randint(VOCABULARY, (1000 * BATCH, LENGTH)))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten())


def _anonymous_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def note_baseline():
    (SHARED / f"baseline-{os.getpid()}").write_text(str(_anonymous_memory()))


def finished(step):
    with (SHARED / "commits").open("a") as log:
        log.write(f"{os.getpid()} {step} {time.monotonic()}\n")


def build(megabytes):
    import lockstep

    note_baseline()
    with torch.device("meta"):
        model = Transformer(megabytes)
    return lockstep.Recipe(
        model=model, train_data=data(), loss=loss_of, on_step=lambda c: finished(c.step)
    )


def _stock_model(strategy, megabytes):
    with torch.device("meta") if strategy == "fsdp" else contextlib.nullcontext():
        model = Transformer(megabytes)
    if strategy != "fsdp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=strategy != "ddp")
    for module in (*model.blocks, model):
        fully_shard(module)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter.to_local().detach(), std=0.02)
    return model


def stock_loop(strategy, megabytes, saves):
    """If it saves, then after every step, so that a restart has nothing to do again."""
    import torch._dynamo

    note_baseline()
    dist.init_process_group("gloo")
    model, samples, step = _stock_model(strategy, megabytes), data(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if (latest := SHARED / "latest").exists():
        step = int(latest.read_text())
        dcp.load(saved := state(), checkpoint_id=SHARED / f"checkpoint-{step % 2}")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    while True:
        mine = step % 1000 * BATCH + torch.arange(dist.get_rank(), BATCH, dist.get_world_size())
        optimizer.zero_grad()
        loss_of(model, samples[mine]).backward()
        optimizer.step()
        finished(step := step + 1)
        if saves:
            dcp.save(state(), checkpoint_id=SHARED / f"checkpoint-{step % 2}")
            if dist.get_rank() == 0:
                latest.with_suffix(".tmp").write_text(str(step))
                latest.with_suffix(".tmp").replace(latest)
            dist.barrier()


if __name__ == "__main__":
    stock_loop(sys.argv[1], float(sys.argv[2]), saves="--saves" in sys.argv)
