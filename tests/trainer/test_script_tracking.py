"""The parts of a script's own state that need no process: liveness, changes, and resizing."""

import collections
import copy
import dataclasses
import enum
import itertools
import pathlib
import random
import textwrap

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler

from lockstep.script import counters, folders, resize
from lockstep.script.loaders import Samples
from lockstep.script.rank_states import RankStates
from lockstep.tracking import namespaces, source
from lockstep.tracking.changes import Changes
from lockstep.tracking.ownership import Ownership

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("body", "live", "tail"),
    [
        ("a = f(x); b += a\ncommit()", "b f", ()),
        ("a = f(x)\ncommit()\nif a > b:\n    b = a", "a b f", (4,)),
        ("if c:\n    a = x\ncommit()\nb = [a for a in x]", "c x", (5,)),
        ("with c:\n    commit()\n    b = 1", "c", (2, 4)),
        ("try:\n    commit()\nexcept E:\n    b(a)", "E a b", ()),
        ("commit(); a = b", "b", None),
        ("a = x\ncommit()\nif c:\n    break\na = 0", "c", (4,)),
        ("def g():\n    return b\na = g()\ncommit()", "b", ()),
    ],
)
def test_only_variables_that_a_later_line_may_read_are_live(tmp_path, body, live, tail):
    text = "for x in data:\n" + textwrap.indent(body, "    ")
    (path := tmp_path / "train.py").write_text(text)
    line = next(n for n, one in enumerate(text.splitlines(), 1) if "commit" in one)
    site = source.site(compile(text, str(path), "exec"), line)
    assert site.live - {"commit"} == set(live.split())
    assert (site.tail and tuple(lines.start for lines in site.tail)) == tail


class Phase(enum.Enum):
    WARM, COLD = 1, 2


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 0


class Meter:
    def __init__(self):
        self.values, self.me = [], self


def build():
    torch.manual_seed(0)
    return {
        "count": 0,
        "history": [],
        "table": {},
        "long": list(range(5000)),
        "array": np.zeros(5000),
        "tensor": torch.zeros(5000),
        "meter": Meter(),
        "slotted": Slotted(),
        "net": nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)),
        "generators": [random.Random(0), np.random.default_rng(0), torch.Generator()],
        "anything": None,
    }


NEW_VALUES = [
    lambda n: Point(n, [n]),
    lambda n: {n, "a"},
    lambda n: collections.deque([n], 3),
    lambda n: collections.defaultdict(list, a=[n]),
    lambda n: collections.Counter(a=n),
    lambda n: (pathlib.Path(f"/{n}"), range(n), Phase.COLD, torch.float16, b"x", np.float32(n)),
    lambda n: torch.full((3000,), n, dtype=torch.bfloat16),
    Slotted,
]
CHANGES = [
    lambda v, n: v.update(count=v["count"] + 1),
    lambda v, n: v["history"].extend({"loss": n + i} for i in range(n)),
    lambda v, n: v["table"].update((len(v["table"]), i) for i in range(n)),
    lambda v, n: v["table"].pop(0, None),
    lambda v, n: v["long"].reverse(),
    lambda v, n: v["long"].__setitem__(1001, n),
    lambda v, n: v["array"].__setitem__(2001, n),
    lambda v, n: v["tensor"].data.__setitem__(4001, n),
    lambda v, n: v["meter"].values.append(torch.tensor(n)),
    lambda v, n: v.update(meter=Meter(), alias=v["meter"].values),
    lambda v, n: setattr(v["slotted"], "value", n),
    lambda v, n: v["net"][0].weight.data.mul_(0.9),
    lambda v, n: (v["net"].train(n % 2 == 0), setattr(v["net"][1], "p", n / 1000)),
    lambda v, n: (v["generators"][0].random(), v["generators"][1].random()),
    lambda v, n: torch.rand(1, generator=v["generators"][2]),
    lambda v, n: v.update(anything=NEW_VALUES[n % len(NEW_VALUES)](n)),
]


def summary(variables):
    v = copy.deepcopy(variables)
    python, numpy, of_torch = v.pop("generators")
    net, meter = v.pop("net"), v.pop("meter")
    of_objects = net[0].weight.sum(), net.training, net[1].p, meter.values, meter.me is meter
    draws = python.random(), numpy.random(), torch.rand(1, generator=of_torch)
    arrays = v.pop("array").tolist(), v.pop("tensor").tolist()
    held = v.pop("anything")
    return repr(
        (
            sorted(v.items()),
            of_objects,
            draws,
            arrays,
            sorted(map(str, held)) if type(held) is set else held,
        )
    )


def tracker(variables):
    return Changes({}, [], Ownership("tests"), more=[namespaces.of_dict("v", variables)])


@pytest.mark.parametrize("seed", range(12))
def test_another_process_gets_any_changes_and_loses_its_own(seed):
    pick, variables, ranks = random.Random(seed), build(), RankStates()
    changes = tracker(variables)
    for _ in range(6):  # as many as are looked at thoroughly
        for change in pick.sample(CHANGES, 6):
            change(variables, pick.randrange(1, 200))
        ranks.exchange(changes.update([]), "commit")

    others = tracker(restarted := build())
    for change in pick.sample(CHANGES, 6):
        change(restarted, 7)
    assert others.restore(ranks.latest.of(0), ranks.latest.shared, []) == {}
    assert summary(restarted) == summary(variables)


def test_an_update_has_only_the_end_of_a_history_and_nothing_of_the_data():
    variables = {"history": [], "data": list(range(10**5))}
    changes, sizes = tracker(variables), []
    for step in range(3000):
        variables["history"].append(step / 7)
        update = changes.update([], probes=False)
        sizes.append(sum(len(data or b"") for data in update.entries.values()))
    assert np.mean(sizes[2000:]) < 1.2 * np.mean(sizes[:1000]) < 1500


def test_what_cannot_be_copied_is_named_and_what_is_the_processs_is_left(tmp_path):
    def make():
        return {"cycle": None, "log": None, "api_key": ""}

    variables, ranks = make(), RankStates()
    changes = tracker(variables)
    with open(tmp_path / "log", "w") as log:
        variables.update(cycle=itertools.cycle("ab"), log=log, api_key="hunter2")
        ranks.exchange(changes.update([]), "commit")
    assert changes.lost == {"v.cycle": "cycle"} and b"hunter2" not in repr(ranks.latest).encode()
    restarted = make()
    assert tracker(restarted).restore(ranks.latest.of(0), {}, []) == {"v.cycle": "a cycle"}
    assert restarted == make()


def test_a_walk_says_where_its_depth_ends():
    chain = None
    for _ in range(30):
        chain = [chain]
    assert tracker({"chain": chain}).cut_at == "v.chain" + "[0]" * 24


def epoch_of(size, ranks, batch):
    samplers = (DistributedSampler(range(size), ranks, rank) for rank in range(ranks))
    return [list(BatchSampler(sampler, batch, False)) for sampler in samplers]


@pytest.mark.parametrize("seed", range(40))
def test_a_resized_epoch_has_each_sample_once(seed):
    pick = random.Random(seed)
    size, batch = pick.randrange(60, 200), pick.randrange(2, 6)
    before, after = pick.sample(range(1, 6), 2)
    old = epoch_of(size, before, batch)
    steps = pick.randrange(1, len(old[0]) - 1)
    seen = [index for batches in old for one in batches[:steps] for index in one]
    new = epoch_of(size, after, batch)
    assert resize.rest_of_epoch(new, Samples().plus([*seen[1:], size]), size) is None

    rest = resize.rest_of_epoch(new, Samples().plus(seen), size)
    dealt = resize.deal(rest, batch, after, drop_last=False)
    assert all(len(step) == after and all(0 < len(one) <= batch for one in step) for step in dealt)
    seen += [index for step in dealt for one in step for index in one]
    assert set(seen) == set(range(size)) and len(seen) == size + max(after - len(rest), 0)


def test_counts_around_the_batches_include_those_that_were_skipped():
    def batches():
        counters.note_skipped(3, 13)
        yield from "defgh"

    assert list(counters._enumerate(batches(), 1))[:2] == [(4, "d"), (5, "e")]
    assert list(counters._zip("ABCDE", batches())) == [("D", "d"), ("E", "e")]
    assert list(counters._zip(range(3, 5), batches())) == [(3, "d"), (4, "e")]
    assert next(counters._enumerate(batches(), 10)) == next(counters._enumerate(batches(), 13))
    assert list(counters._slice(batches(), 5)) == ["d", "e"]
    assert list(counters._enumerate("ab", 5)) == [(5, "a"), (6, "b")]


@pytest.mark.parametrize(
    ("new", "old", "is_same_job", "moved"),
    [
        (
            "out/2027-01-02/09-00-00/best",
            "out/2027-01-01/23-59-00/best",
            False,
            "out/2027-01-02/09-00-00",
        ),
        ("logs/version_1", "logs/version_0", False, "logs/version_1"),
        ("runs/exp2", "runs/exp1", True, "runs/exp2"),
        ("runs/exp2", "runs/exp1", False, None),
        ("runs/b", "runs/a", True, None),
        ("runs/20270102", "runs/20270102", True, None),
    ],
)
def test_only_a_stamped_folder_leads_back(monkeypatch, new, old, is_same_job, moved):
    monkeypatch.setattr("os.environ", {})
    move = folders.find_move(f"/project/{new}", f"/project/{old}", is_same_job=is_same_job)
    assert (move and str(move.new)) == (moved and f"/project/{moved}")
