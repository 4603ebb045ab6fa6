"""Replicas that differ are repaired or end the job, and are never saved as good."""

import operator
import random
import re

import pytest
import torch
from torch import nn

from lockstep import BadInput
from lockstep.recovery.replicas import ReplicaCheck, mismatches, outlier
from lockstep.state import fingerprint
from tests.harness import chaos
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, state_of, take_steps
from tests.recipes.changing import network, recipe


def spec(ranks, **fields):
    settings = {"evaluate": {}, "checkpoint": {"everySteps": 10}, "checkReplicasEverySteps": 5}
    job = chaos.spec(20, workers=1, ranks=ranks, **settings | fields)
    return job | {"hangTimeoutSeconds": 0}


def flip(step, rank, bit=0):
    return {"step": step, "when": "commit", "how": "flip a bit", "rank": rank, "bit": bit}


def saved_steps(run):
    return {int(one.parent.name[5:14]) for one in run.output.glob("checkpoints/*/manifest.json")}


KILL = {"step": 13, "when": "forward", "how": "kill", "rank": 2}
NO_CHECKPOINTS = {"checkpoint": {"everySteps": 1000}}


@pytest.mark.parametrize(
    ("ranks", "fields", "faults", "blamed", "lost"),
    [
        (3, {"recovery": "inPlace"}, [flip(17, 1, 22)], 1, 5),
        (2, {"recovery": "handover"} | NO_CHECKPOINTS, [flip(12, 1, 22)], None, 5),
        # Rank 2 takes rank 0's damaged state, and must not outvote rank 1 with it.
        (3, NO_CHECKPOINTS, [flip(12, 0, 22), KILL], None, 4),
        (2, chaos.SHARDED["head"], [flip(17, 0, 22)], None, 5),
    ],
    ids=["three ranks", "two ranks", "a copy has no vote", "sharded"],
)
def test_a_flipped_bit_leaves_no_trace(start, tmp_path, ranks, fields, faults, blamed, lost):
    job = spec(ranks, **fields)
    uninterrupted, run = start(job), start(job, env=chaos.arm(tmp_path / "faults", faults)).finish()
    status, failure = run.status, run.status["lastFailure"]
    assert (failure["reason"], status["failures"]) == ("ReplicaMismatch", len(faults))
    assert re.match(r"model/\S*1.weight differs between rank", failure["message"])
    assert (None if failure.get("isShared") else failure["rank"]) == blamed
    assert (status["stepsLost"], status["lastRecovery"]["way"]) == (lost, "handover")
    assert same_bits(run.weights(), uninterrupted.finish().weights())
    assert [one.get("loss") for one in run.history()] == [
        one.get("loss") for one in uninterrupted.history()
    ]


def test_a_mismatch_has_its_own_metric(start, tmp_path):
    kill = {"step": 3, "when": "forward", "how": "kill", "rank": 2}
    job = spec(3)
    job["train"]["steps"] = 10**6
    run = start(job, env=chaos.arm(tmp_path / "faults", [kill, flip(15, 1)]))
    run.wait_for_step(25)
    counters = "lockstep_failures_total", "lockstep_replica_mismatches_total"
    assert list(map(run.metrics().value, counters)) == [2, 1]


def test_a_mismatch_that_comes_back_with_the_same_steps_ends_the_job(start, tmp_path):
    run = start(spec(2), env=chaos.arm(tmp_path / "faults", [flip(12, 0, 22) | {"always": True}]))
    facts = "after step 15, on a second try too. They were last alike after step 11"
    assert re.search(f"have diverged: model/1.weight differs .*{facts}", run.finish(2).log)
    assert "The likely cause" in run.log and "Traceback" not in run.log
    assert saved_steps(run) <= {10} and not (run.output / "model.pt").exists()


class FromTheFirstBatch(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "ready"):
            self.bias.data.copy_(-x.mean(0))
            self.ready = True
        return super().forward(x)


class Noisy(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


def second_network(group, *, own_data):
    critic = network()
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)

    def on_step(_):
        optimizer.zero_grad()
        critic(torch.randn(3, 4) + group.rank * own_data).sum().backward()
        optimizer.step()

    return recipe(on_step=on_step, state={"critic": critic})


def verdicts(group):
    def verdict(build, **fields):
        take_steps(state := state_of(build, batchSize=6, **fields), 2, group)
        try:
            ReplicaCheck(state.registry, state.counters, group, print, 1).run()
        except BadInput as error:
            return str(error).split()[4], state.registry.is_consistent
        return "alike", state.registry.is_consistent

    return [
        verdict(lambda: recipe(FromTheFirstBatch(4, 4))),
        verdict(lambda: recipe(optimizer=lambda m: Noisy(m.parameters())), optimizer=None),
        verdict(lambda: second_network(group, own_data=False)),
        verdict(lambda: second_network(group, own_data=True)),
    ]


def test_changes_outside_the_optimizer_stay_alike_or_the_tensor_is_named():
    alike = "alike", True
    expected = [("model/bias", False), alike, alike, ("state/critic/0.weight", False)]
    assert on_ranks(3, verdicts) == [expected] * 3


@pytest.mark.parametrize(
    ("values", "copies", "expected"),
    [
        (["aa", "ba", "aa"], (), 1),
        (["bb", "aa", "aa", "aa"], (), 0),
        (["aa", "ba"], (), None),
        (["aa", "aa", "ba", "ba"], (), None),
        (["aa", "aa", "ba", "ca"], (), None),
        (["ba", "ab", "aa"], (), None),
        (["aa", "ba", "aa"], (0, 2), None),
        (["aa", "aa", "ba"], (0, 2), 2),
    ],
)
def test_who_is_an_outlier(values, copies, expected):
    tables = [dict(zip("xy", value, strict=True)) for value in values]
    lineages = ["copied" if rank in copies else str(rank) for rank in range(len(values))]
    assert outlier(mismatches(tables, operator.eq), lineages) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
@pytest.mark.parametrize("length", [1, 1000, 40_001])
def test_any_flipped_bit_changes_a_fingerprint(dtype, length):
    generator = random.Random(length)
    tensor = (torch.arange(length + 1) % 100).to(dtype)[1:]  # not aligned to 8 bytes
    (before,), data = fingerprint.of_tensors([tensor]), tensor.view(torch.uint8)
    for position in (0, len(data) - 1, *generator.choices(range(len(data)), k=50)):
        data[position] ^= (bit := 1 << generator.randrange(8))
        assert fingerprint.of_tensors([tensor]) != [before]
        data[position] ^= bit
    assert fingerprint.of_tensors([tensor.clone()]) == [before]
