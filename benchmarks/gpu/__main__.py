"""Lockstep beside a bare DDP loop and torchrun, in bf16, in at most 8 minutes."""

import argparse
import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import contenders, launch
from benchmarks.gpu import models
from benchmarks.gpu.contenders import LEARNING_RATE
from tests.gpu import machine
from tests.harness.jobs import train
from tests.harness.local import Run
from tests.harness.waiting import wait_for

SCRIPT = Path(__file__).with_name("contenders.py")
GPUS = len(machine.GPUS)
LIMIT_SECONDS = 470
RUNS, KILLS = 2, 3
TORCHRUN = {
    "torchrun": [],
    "torchrun, forking": ["--start-method=fork", "--run-path", "--monitor-interval=0.02"],
}


def prepare(folder, **settings):
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps({"gpus": GPUS, **settings}))
    return settings


@contextlib.contextmanager
def lockstep(folder, settings):
    ranks = settings["ranks"]
    spec = {"processesPerWorker": ranks, "backoffLimit": 2 * KILLS}
    env = {"SHARED": str(folder)}
    if GPUS:
        spec = {"backoffLimit": 2 * KILLS, **machine.placement(ranks)}
        env["CUDA_VISIBLE_DEVICES"] = machine.devices(ranks)
    spec["train"] = train(
        recipe="benchmarks.gpu.contenders:build",
        steps=10**9,
        batchSize=settings["batch"] * ranks,
        precision="bf16",
        cudnnBenchmark=not settings["recovery"],
        optimizer={"name": "adamw", "lr": LEARNING_RATE},
    )
    with contextlib.closing(Run(folder, spec, env=env)) as run:
        try:
            yield run.process
        except BaseException:
            print(run.log[-3000:])
            raise
        if GPUS and settings["recovery"]:
            print(*(f"  {line}" for line in run.log.splitlines() if "GPU: " in line), sep="\n")


def bare(folder, settings, options=()):
    restarts = f"--max-restarts={KILLS if settings['recovery'] else 0}"
    return launch.torchrun(folder, settings["ranks"], restarts, *options, SCRIPT)


def measure_once(contender, folder, **settings):
    result = folder / "result.json"
    with contender(folder, prepare(folder, recovery=False, **settings)) as process:
        wait_for(lambda: result.exists() or process.poll() is not None, "the result", 120)
        return json.loads(result.read_text())


def throughput(folder, model, small):
    ranks, batch = GPUS or 2, models.batch_per_rank(model, small)
    settings = {"model": model, "small": small, "ranks": ranks, "batch": batch}
    results = {lockstep: [], bare: []}
    # There and back, so that a GPU that slows down as it warms up favours neither.
    for number, contender in enumerate(
        [lockstep, bare, bare, lockstep][: 2 if small else 2 * RUNS]
    ):
        place, steps = folder / f"{model}-{number}", 10 if small else 100
        results[contender].append(measure_once(contender, place, steps=steps, **settings))
    rates = [[one["rate"] * batch * ranks for one in runs] for runs in results.values()]
    peaks = [max(one["memory"] for one in runs) / 2**20 for runs in results.values()]
    print(f"{model}, {ranks} ranks of {batch} samples")
    print(
        f"  samples a second: Lockstep {launch.spread(rates[0], ',.1f')},"
        f" bare DDP {launch.spread(rates[1], ',.1f')};"
        f" ratio {median(rates[0]) / median(rates[1]):.3f} (aim on GPUs: 0.98 or more)"
    )
    print(
        f"  {'peak GPU' if GPUS else 'resident'} memory: Lockstep {peaks[0]:,.0f} MiB,"
        f" bare DDP {peaks[1]:,.0f} MiB; ratio {peaks[0] / peaks[1]:.3f} (aim: 1.05 or less)"
    )


def recovery(folder, small):
    ranks, times = max(GPUS, 2), {}
    # A smaller batch, since two ranks may have to share a GPU.
    settings = {"model": "resnet50", "small": small, "ranks": ranks, "batch": 4 if small else 32}
    print(f"resnet50, {ranks} ranks: from SIGKILL of one to the next finished step")
    if GPUS and ranks > GPUS:
        os.environ.update(machine.OVER_SOCKETS)
    for name, options in {"Lockstep": None, **TORCHRUN}.items():
        place = folder / name
        prepared = prepare(place, recovery=True, **settings)
        with lockstep(place, prepared) if options is None else bare(place, prepared, options):
            times[name] = []
            for number in range(1 if small else KILLS):
                contenders.wait_for_steps(place, 3, ranks)
                times[name].append(contenders.kill_a_rank(place, number, ranks))
        ratio = median(times[name]) / median(times["Lockstep"])
        lead = "" if options is None else f"; Lockstep is {ratio:.1f} times as fast"
        print(f"  {name}: {launch.spread(times[name])} s{lead}")


def _out_of_time(*_):
    raise SystemExit(f"stopped after {LIMIT_SECONDS} s: the figures above are complete")


def main():
    parser = argparse.ArgumentParser("benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models; the default on CPUs")
    small, began = parser.parse_args().small or not GPUS, time.monotonic()
    if not GPUS:
        print("No GPU: tiny models on CPUs. This checks the benchmark, and says nothing of GPUs.")
    os.environ.update(machine.ON_LOOPBACK, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(LIMIT_SECONDS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for model in models.MODELS:
            throughput(Path(folder), model, small)
        recovery(Path(folder), small)
    print(f"took {time.monotonic() - began:.0f} s")


main()
