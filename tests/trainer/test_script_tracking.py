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
    lambda v, n: v.update(history=[n], earlier=v["history"]),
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


@pytest.mark.parametrize("seed", range(40))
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
        variables["settings"] = {"hf_token": "hunter2"}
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
        ("out/checkpoint-1000", "out/checkpoint-500", True, None),
        ("runs/b", "runs/a", True, None),
        ("runs/20270102", "runs/20270102", True, None),
    ],
)
def test_only_a_stamped_folder_leads_back(monkeypatch, new, old, is_same_job, moved):
    monkeypatch.setattr("os.environ", {})
    move = folders.find_move(f"/project/{new}", f"/project/{old}", is_same_job=is_same_job)
    assert (move and str(move.new)) == (moved and f"/project/{moved}")


class DotDict(dict):
    __getattr__ = dict.__getitem__


def grid(size):
    cells = [Meter() for _ in range(size * size)]
    for index, cell in enumerate(cells):
        cell.values = [cells[(index + step) % len(cells)] for step in (1, -1, size, -size)]
    return cells


ODD = {
    "a traced module": lambda: torch.jit.trace(nn.Linear(1, 1), torch.ones(1)),
    "a lazy module": lambda: nn.LazyLinear(1),
    "a big-endian array": lambda: np.zeros(3, ">i4"),
    "a nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "a sparse tensor": lambda: torch.eye(2).to_sparse(),
    "a conjugate": lambda: torch.ones(2, dtype=torch.cfloat).conj(),
    "a dict with attributes": lambda: DotDict(loss=0),
    "cells that link to each other": lambda: grid(4),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD)
def test_an_odd_object_ends_no_job(name):
    changes = tracker(variables := {"built": ODD[name]()})
    variables["later"] = ODD[name]()
    assert "v.later" in changes.update([]).entries


def after_restart(build, train):
    variables, ranks = build(), RankStates()
    changes = tracker(variables)
    train(variables)
    ranks.exchange(changes.update([]), "commit")
    restarted = build()
    return restarted, tracker(restarted).restore(ranks.latest.of(0), ranks.latest.shared, [])


@pytest.mark.filterwarnings("ignore")
def test_aliases_recurrent_modules_and_scalers_come_back_as_they_were():
    def build():
        torch.manual_seed(0)
        return {"net": nn.LSTM(2, 2), "scaler": torch.cuda.amp.GradScaler()}

    def train(v):
        v.update(alias=v["net"].state_dict(), best=copy.deepcopy(v["net"]), top=torch.eye(2).max(0))
        v["scaler"]._init_scale = 8.0

    v, failed = after_restart(build, train)
    assert failed == {} and v["scaler"]._init_scale == 8 and v["top"].indices.tolist() == [0, 1]
    assert v["best"](torch.ones(1, 2))[0].equal(v["net"](torch.ones(1, 2))[0])
    v["net"].bias_hh_l0.data.zero_()
    assert not v["alias"]["bias_hh_l0"].any() and v["best"].bias_hh_l0.any()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_data_frame_that_changes_is_named(is_replaced):
    import pandas

    def train(v):
        v["table"] = v["table"].copy() if is_replaced else v["table"]
        v["table"].loc[0, "loss"] = 1.0

    _, failed = after_restart(lambda: {"table": pandas.DataFrame({"loss": [0.0]})}, train)
    assert failed == {"v.table" + "[:]" * (not is_replaced): "a DataFrame"}


def test_a_merge_loses_no_file(tmp_path):
    for folder, text in (("old", "1"), ("new", "2")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config").write_text(text)
    folders.merge(folders.Move(tmp_path / "new", tmp_path / "old"))
    assert (tmp_path / "new/config").read_text() == "1"
    folders.remove_links([folders.links.pop()])
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    found = {str(path.relative_to(tmp_path)): path.read_text() for path in files}
    assert found == {"old/config": "1", "old/.restarts/new/config": "2"}
