"""The workload under torchft: a lighthouse, one replica group for each rank, and warm replacements.

    python -m benchmarks.torchft_job RANKS MEGABYTES

torchft leaves the restart of a dead replica to its scheduler. Here it gets the best case: a
process that has already built its model and optimizer starts at once.
"""

import logging
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from benchmarks import workload

LIGHTHOUSE = "127.0.0.1:29510"
TIMEOUT = timedelta(seconds=2)


def lighthouse(ranks):
    """Its timeouts are as short as two busy cores allow, so that a quorum forms again quickly."""
    from torchft.coordination import LighthouseServer

    timing = {"join_timeout_ms": 100, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 200}
    _server = LighthouseServer(LIGHTHOUSE, min_replicas=ranks - 1, **timing)
    time.sleep(10**6)


def flat_gradients(model):
    """For one all-reduce a step. torchft's DDP wrapper is slower, and can crash the survivors."""
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def replica(ranks, megabytes, assignments):
    import torchft

    logging.disable(logging.INFO)
    torch.manual_seed(0)
    model, data = workload.model_and_data(megabytes)
    optimizer = workload.optimizer_for(model)
    gradients = flat_gradients(model)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    rank = assignments.get()
    os.environ["RANK"] = str(rank)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=ranks - 1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=str(rank),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=50),
    )
    guarded = torchft.Optimizer(manager, optimizer)
    while True:
        step = manager.current_step()
        inputs, targets = workload.batch_of(data, step, rank, ranks)
        guarded.zero_grad(set_to_none=False)
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        manager.allreduce(gradients).wait()
        guarded.step()
        if manager.current_step() > step:
            workload.finished(manager.current_step(), loss.item())


def main(ranks, megabytes):
    os.environ["RUST_LOG"] = "error"
    # Imported before the forks, so that warming up a replacement takes little from training.
    workload.optimizer_for(torch.nn.Linear(1, 1))
    context = multiprocessing.get_context("fork")
    context.Process(target=lighthouse, args=(ranks,)).start()

    def warm_up():
        assignments = context.SimpleQueue()
        process = context.Process(target=replica, args=(ranks, megabytes, assignments))
        process.start()
        return process, assignments

    warm, training = [warm_up() for _ in range(2 * ranks)], {}
    while True:
        for rank in set(range(ranks)) - {rank for rank, _ in training.values()}:
            process, assignments = warm.pop(0) if warm else warm_up()
            assignments.put(rank)
            training[process.sentinel] = rank, process
        if not (dead := wait(list(training), timeout=3)):
            warm += [warm_up() for _ in range(ranks - len(warm))]
        for sentinel in dead:
            training.pop(sentinel)[1].join()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
