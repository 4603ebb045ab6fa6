"""A recipe and a script whose rank 1 goes wrong on the node where it first ran, or on any.

$FAULT says how, $FROM_STEP from when, and $SHARED is a folder that all nodes see.
"""

import contextlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import lockstep

SHARED, FAULT = Path(os.environ["SHARED"]), os.environ["FAULT"]


def is_struck():
    node = os.environ["LOCKSTEP_NODE"]
    if os.environ["RANK"] == "1":
        with contextlib.suppress(FileExistsError), (SHARED / "bad").open("x") as file:
            file.write(node)
        return FAULT == "bug" or (SHARED / "bad").read_text() == node
    return False


def work(step):
    fault = FAULT if step >= int(os.environ["FROM_STEP"]) and is_struck() else None
    if fault in ("crash", "bug"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if not (SHARED / "hurry").exists():
        time.sleep({"hang": 1000, "slow": 0.6}.get(fault, 0.2))


def model_and_data():
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    return nn.Linear(4, 4), TensorDataset(inputs, inputs.argmax(1))


def build():
    model, data = model_and_data()
    done = {"steps": 0}

    def loss(model, batch):
        work(done["steps"])
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def on_step(context):
        done["steps"] = context.step

    return lockstep.Recipe(model=model, train_data=data, loss=loss, on_step=on_step)


def main():
    model, data = model_and_data()
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = lockstep.resume(wrapped, optimizer)
    for step in range(run.step, int(os.environ["STEPS"])):
        work(step)
        inputs, targets = data[step % 64]
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs), targets).backward()
        optimizer.step()
        run.commit()


if __name__ == "__main__":
    main()
