"""From SIGKILL of one of a script's 3 ranks to its next finished step, beside torchrun.

Under torchrun the script starts from its first step, which spares it a checkpoint's loading.
"""

import contextlib
import os
from statistics import median

from transformers import AutoModelForCausalLM

from benchmarks import contenders, launch
from tests.harness import chaos, scripts
from tests.harness.local import Run

KILLS = 6
WORKLOADS = {
    "plain DDP": ["plain.py"],
    "the Trainer on a tiny GPT-2": ["hugging_face.py", "--tiny"],
    "the Trainer on distilgpt2": ["hugging_face.py"],
}


def lockstep(folder, words):
    return contextlib.closing(Run(folder, scripts.spec(*words), env=launch.environment(folder)))


def torchrun(folder, words, *options):
    script = scripts.SCRIPTS / words[0], *words[1:]
    return launch.torchrun(folder, scripts.RANKS, "--max-restarts=1000", *options, *script)


def forking_torchrun(folder, words):
    return torchrun(folder, words, *launch.FORK)


def measure(contender, folder, words):
    os.environ.update(chaos.arm(folder))
    times = []
    with contender(folder, words):
        for number in range(KILLS):
            contenders.wait_for_steps(folder, 12)
            times.append(contenders.kill_a_rank(folder, number))
    return times


def main(folder):
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")  # so that no restart asks the Hub
    before = dict(os.environ)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.update(EPOCHS="100000", STEPS="100000", PYTHONPATH=str(scripts.SCRIPTS))
    for name, words in WORKLOADS.items():
        ours = measure(lockstep, folder / name / "lockstep", words)
        print(f"  {name}, Lockstep: {launch.spread(ours)} s", flush=True)
        for peer in (torchrun, forking_torchrun):
            theirs = measure(peer, folder / name / peer.__name__, words)
            ratio = f"{median(theirs) / median(ours):.1f} times as long"
            print(f"  {name}, {peer.__name__}: {launch.spread(theirs)} s, {ratio}", flush=True)
    os.environ.clear()
    os.environ.update(before)
