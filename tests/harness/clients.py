"""Every kind of training loop that recovers, with the faults that it can be given.

`tests/recovery/test_chaos.py`, `tests/gpu/test_chaos.py` and the soak benchmarks all run `ordeal`.
"""

from dataclasses import dataclass, field

import torch

from benchmarks.launch import torchrun
from tests.harness import chaos, environments, scripts
from tests.harness.chaos import fault
from tests.harness.local import same_bits


@dataclass(frozen=True)
class BuiltInLoop:
    """`tests.recipes.faulty`, with these fields of `spec.train`."""

    kinds: list
    fields: dict = field(default_factory=dict)
    workers: int = 2
    is_sharded: bool = False

    def plan(self, seed, count=None):
        """The faults, and the job that gets them."""
        faults = chaos.plan(seed, self.kinds, chaos.RANKS, 10, 10, count)
        steps = faults[-1]["step"] + 20
        spec = chaos.spec(steps, workers=self.workers, **self.fields)
        hangs = any(one["how"] == "stop" for one in faults)
        spec["hangTimeoutSeconds"] = (4 if self.is_sharded else 2) if hangs else 60
        return [*faults, fault(steps, "finish", "kill", None)], spec

    def compare(self, disturbed, run_again, folder):
        def evaluations(run):
            return [entry for entry in run.history() if "validationSamples" in entry]

        expected = run_again()
        assert same_bits(disturbed.weights(), expected.weights())
        assert same_bits(disturbed.weights("best.pt"), expected.weights("best.pt"))
        assert evaluations(disturbed) == evaluations(expected)
        is_in_place = self.fields.get("recovery") == "inPlace"
        assert ("recovered in place" in disturbed.log) == is_in_place


@dataclass(frozen=True)
class Script:
    """One of `tests/scripts`, with its arguments. It takes 60 steps, unless told otherwise."""

    command: str
    workers: int = scripts.RANKS
    is_sharded: bool = False
    faults: tuple = ()
    """In place of random ones."""
    count: int = 9

    def plan(self, seed, count=None, spacing=6):
        count = count or self.count
        random = chaos.plan(seed, chaos.IN_A_SCRIPT, scripts.RANKS, 3, spacing, count - 1)
        faults = list(self.faults) or [*random, fault(0, "end", "kill", 0)]
        return faults, scripts.spec(*self.command.split(), workers=self.workers)

    def compare(self, disturbed, run_again, folder):
        """With plain torchrun on CPUs. On the stand-in for GPUs only Lockstep can start it."""
        name, *arguments = self.command.split()
        if "--gpu" in arguments:
            expected = run_again().weights()
        else:
            with torchrun(folder, scripts.RANKS, scripts.SCRIPTS / name, *arguments) as process:
                assert process.wait(1800) == 0
            expected = torch.load(folder / "model.pt")
        assert same_bits(disturbed.weights(), expected), disturbed.log
        assert "warning: " not in disturbed.log and "restarts are cold" not in disturbed.log


@dataclass(frozen=True)
class Parallel:
    """One of the scripts that shard, with its arguments. Its state has that many `parts`."""

    command: str
    ranks: int = 2
    parts: int | None = None
    is_sharded = True

    @property
    def env(self):
        name = "deepspeed" if "zero" in self.command.split() else None
        return environments.activated(name) | {"DS_ACCELERATOR": "cpu"}

    def spec(self, steps, **variables):
        workers = 2 if self.ranks == 4 else self.ranks
        spec = scripts.spec(*self.command.split(), workers=workers, ranks=self.ranks)
        variables["STEPS"] = steps
        spec["env"] += [{"name": name, "value": str(one)} for name, one in variables.items()]
        return spec

    def plan(self, seed, count=2, step_seconds=0):
        faults = chaos.plan(seed, chaos.KILLS, self.ranks, 3, 3, count, step_seconds + 0.01)
        return faults, self.spec(faults[-1]["step"] + 3, STEP_SECONDS=step_seconds)

    def plainly(self, folder, steps, **variables):
        """Each rank's weights, from torchrun."""
        name, *arguments = self.command.split()
        command, env = (scripts.SCRIPTS / name, *arguments), self.env | variables
        env["STEPS"] = str(steps)
        with torchrun(folder, self.ranks, *command, env=env, python="python") as process:
            assert process.wait(1800) == 0
        return torch.load(folder / "model.pt")

    def compare(self, disturbed, run_again, folder):
        expected = self.plainly(folder, disturbed.status["progress"]["step"])
        assert same_bits(disturbed.weights(), expected), disturbed.log
        assert "\nwarning: " not in disturbed.log and "restarts are cold" not in disturbed.log
        assert disturbed.status["protection"]["protected"]
        last = max(disturbed.output.glob("checkpoints/*"))
        parts = {path.read_bytes() for path in last.glob("part-*/chunks.bin")}
        assert len(parts) == (self.parts or self.ranks), "each part must hold something else"


# CI has the first group, and `make test-soak` the second.
PARALLEL = [
    Parallel("parallel.py zero 2 bf16 frozen offload"),
    Parallel("parallel_trainer.py zero 3 bf16 frozen offload best"),
    Parallel("parallel_trainer.py fsdp 2 saves"),
    Parallel("parallel_lightning.py"),
    Parallel("parallel.py fsdp1"),
    Parallel("parallel.py zero_redundancy"),
    Parallel("parallel.py tensor_parallel fsdp", 4),
    Parallel("parallel.py pipeline"),
]
MORE_PARALLEL = [
    Parallel("parallel.py zero 1"),
    Parallel("parallel.py accelerate"),
    Parallel("parallel.py zero 3 bf16 frozen offload compiled", 3),
    Parallel("parallel_trainer.py zero 1"),
    Parallel("parallel_trainer.py zero 2 bf16 frozen offload saves"),
    Parallel("parallel.py accelerate zero"),
    Parallel("parallel.py fsdp1 original frozen", 3),
    Parallel("parallel.py tensor_parallel"),
    Parallel("parallel.py pipeline alike", 4, parts=2),
    Parallel("parallel.py pipeline fsdp", 4),
    Parallel("parallel_lightning.py", 4),
]


def sharded_loop(name, kinds=chaos.FEW, workers=1):
    return BuiltInLoop(kinds, chaos.SHARDED[name], workers, is_sharded=True)


IN_PLACE = BuiltInLoop(chaos.KINDS, {"recovery": "inPlace"})
HAND_OVER = BuiltInLoop(chaos.KINDS + chaos.IN_HAND_OVER, {"recovery": "handover"})


def ordeal(start, folder, client, faults, spec, env=None):
    """Returns the run that had the faults, once it has proved to have left no trace of them."""
    env, log = env or {}, folder / "faults"
    disturbed = start(spec, env=env | chaos.arm(log, faults)).finish(timeout=3600)
    assert chaos.fired(log) == len(faults), disturbed.log
    client.compare(disturbed, lambda: start(spec, env=env).finish(timeout=3600), folder / "plain")
    status = disturbed.status
    assert 0 < status["failures"] <= len(faults)  # two faults in one round are one incident
    assert status["disruptions"] == 0 and "resuming" not in disturbed.log
    if not client.is_sharded:
        assert (chaos.redone(log), status["stepsLost"]) == ([], 0)
    return disturbed
