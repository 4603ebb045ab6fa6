"""An unchanged `trl sft` with LoRA on SmolLM2-135M and 2 ranks, beside torchrun with restarts.

A step ends when the tool prints its loss. For the steps' time the two jobs take turns, each stopped
by a signal while the other runs, since the machine's speed drifts by more than they differ. Under
torchrun a restart begins from the first step, which spares it the loading of a checkpoint.
"""

import contextlib
import itertools
import os
import queue
import signal
import subprocess
import threading
import time
from statistics import mean, median, stdev

import psutil
from huggingface_hub import snapshot_download

from benchmarks import launch
from tests.harness import environments, fine_tuning
from tests.harness.local import LOCKSTEP
from tests.harness.projects import write_tree

MODEL = "HuggingFaceTB/SmolLM2-135M"
KILLS = int(os.environ.get("KILLS", 4))
TURNS = int(os.environ.get("TURNS", 24))
STEPS_IN_A_TURN = 5
UNDER_LOCKSTEP = [LOCKSTEP, "run", "--workers=2", "--set=spec.heartbeatTimeoutSeconds=600"]
UNDER_LOCKSTEP += ["--set=spec.hangTimeoutSeconds=0", "--"]
UNDER_TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
UNDER_TORCHRUN += ["--max-restarts=1000", "--monitor-interval=0.02"]
# TRL's own LoRA, and a step that is short enough on one core to stand for a GPU's.
SETTINGS = {
    "use_peft": True,
    "per_device_train_batch_size": 1,
    "gradient_checkpointing": False,
    "dtype": "float32",
    "max_steps": 10**5,
    "logging_steps": 1,
    "save_strategy": "no",
}


class Job:
    def __init__(self, folder, command, files, environment="tools"):
        env = launch.environment(folder) | environments.activated(environment)
        env |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._process = psutil.Popen(command, cwd=write_tree(folder, files), env=env, **pipes)
        self._steps = queue.SimpleQueue()
        self.log = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self._process.stdout:
            self.log.append(line)
            if "{'loss'" in line and "[worker 1]" not in line:
                self._steps.put(time.monotonic())

    def steps(self, count):
        """When the next ones end."""
        while not self._steps.empty():
            self._steps.get()
        try:
            return [self._steps.get(timeout=180) for _ in range(count)]
        except queue.Empty:
            raise RuntimeError("".join(self.log[-40:])) from None

    def signal_all(self, number):
        for one in launch.family_of(self._process):
            with contextlib.suppress(psutil.Error):
                one.send_signal(number)

    def rank(self, number):
        """The busiest processes are the ranks."""
        family = launch.family_of(self._process)
        for one in family:
            one.cpu_percent()
        self.steps(1)
        busiest = sorted(family, key=lambda one: one.cpu_percent())[-2:]
        return sorted(busiest, key=lambda one: one.pid)[number % 2]

    def recovery(self, number):
        self.steps(6)
        victim = self.rank(number)
        time.sleep(0.1)  # into the forward pass
        killed_at = time.monotonic()
        victim.kill()
        return self.steps(1)[0] - killed_at

    def close(self):
        self.signal_all(signal.SIGSTOP)
        self.signal_all(signal.SIGKILL)
        self._process.wait()


def step_times(*jobs):
    """For each job, the mean of each of its turns."""
    times = [[] for _ in jobs]
    for job in jobs:
        job.signal_all(signal.SIGSTOP)
    for _, (job, own) in itertools.product(range(TURNS), zip(jobs, times, strict=True)):
        job.signal_all(signal.SIGCONT)
        ends = job.steps(2 + STEPS_IN_A_TURN)
        job.signal_all(signal.SIGSTOP)
        own.append((ends[-1] - ends[1]) / STEPS_IN_A_TURN)
    return times


def compare_steps(*jobs):
    ours, theirs = step_times(*jobs)
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    print(
        f"  a step takes {mean(ours):.3f} s, and {mean(theirs):.3f} s under torchrun:"
        f" {mean(ratios):.3f} ± {2 * stdev(ratios) / TURNS**0.5:.3f} times as long",
        flush=True,
    )


def side_by_side(stack, folder, commands, files, environment="tools"):
    """Lockstep's job and torchrun's, both past their first steps, and stopped."""
    jobs = []
    for name, command in zip(("lockstep", "torchrun"), commands, strict=True):
        job = Job(folder / name, command, files, environment)
        jobs.append(stack.enter_context(contextlib.closing(job)))
        job.steps(12)  # by which Lockstep's fork servers have all their imports
        job.signal_all(signal.SIGSTOP)
    return jobs


def commands_and_files():
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tool = fine_tuning.trl("sft", ["text"], model_name_or_path=model, **SETTINGS)
    sentences = fine_tuning.rows("text", count=2000, words=(32, 32))
    lockstep = [*UNDER_LOCKSTEP, *tool.command.split()]
    torchrun = [*UNDER_TORCHRUN, *tool.under_torchrun.split()]
    return lockstep, torchrun, tool.files | {"data/train.jsonl": sentences}


def main(folder):
    *commands, files = commands_and_files()
    with contextlib.ExitStack() as stack:
        jobs = side_by_side(stack, folder, commands, files)
        if TURNS:
            compare_steps(*jobs)
        recoveries = []
        for job in jobs:
            job.signal_all(signal.SIGCONT)
            recoveries.append([job.recovery(number) for number in range(KILLS)])
            job.signal_all(signal.SIGSTOP)
    print(*(f"  {line}" for line in jobs[0].log if line.startswith("recovered")), sep="", end="")
    ours, theirs = recoveries
    print(
        f"  from SIGKILL to the next step: {launch.spread(ours)} s, and {launch.spread(theirs)} s"
        f" under torchrun, which is {median(theirs) / median(ours):.1f} times as long"
    )
