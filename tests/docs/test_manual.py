"""The manual's manifests, snippets, commands and links."""

import math
import re
import shlex
import subprocess
import sys

import pytest
import torch
from torch.optim import swa_utils

import lockstep as api
from lockstep.collectives.place import Place
from lockstep_cli.grammar import build_parser, parse
from lockstep_cli.options import request_of
from tests.docs.pages import PAGES, blocks
from tests.harness.jobs import load_job
from tests.harness.local import lockstep
from tests.harness.ranks import on_ranks, state_of, take_steps
from tests.harness.tools import ROOT


def commands(page):
    return re.findall(r"^    lockstep ([^[#\n]*)$", PAGES[page].read_text(), re.MULTILINE)


def test_no_snippet_goes_untested():
    found = {page: len(code) for page in PAGES if (code := blocks(page, "python"))}
    two_each = dict.fromkeys(["recipes.md", "techniques.md", "data.md"], 2)
    assert found == two_each | {"client.md": 1, "scripts.md": 1, "hooks.md": 5}


def test_the_manual_stays_short():
    pages = (path for name, path in PAGES.items() if name not in ("README.md", "trainingjob.md"))
    assert sum(len(path.read_text().split()) for path in pages) <= 24_000


def test_the_first_recipe_trains(tmp_path):
    page = "recipes.md"
    (tmp_path / "code").mkdir()
    (tmp_path / "code/moons.py").write_text(blocks(page, "python")[0])
    (tmp_path / "job.yaml").write_text(blocks(page, "yaml")[0])
    here, *on_a_cluster = map(shlex.split, commands(page))
    done = lockstep(*here, cwd=tmp_path)
    assert float(re.findall(r"Succeeded.*validation accuracy (\S+)", done.stdout)[0]) > 0.95
    assert [build_parser().parse_args(words).command for words in on_a_cluster] == [
        "submit",
        "download",
    ]


def test_the_clients_example_runs_on_this_machine(tmp_path):
    (tmp_path / "train.py").write_text("import lockstep\nlockstep.report(loss=0.5)\nprint('hello')")
    program = blocks("client.md", "python")[0].replace("Client()", "Client(local=True)")
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert said.split()[:2] == ["Succeeded", "0.5"] and "[rank 1] hello" in said
    assert (tmp_path / "results/logs").is_dir()


def test_the_readmes_job_is_the_example_but_for_its_schedule(tmp_path):
    (tmp_path / "job.yaml").write_text(blocks("README.md", "yaml")[0])
    example = load_job(str(ROOT / "manifests/examples/digits.yaml"), ["spec.train.schedule="])
    assert load_job(str(tmp_path / "job.yaml")).spec == example.spec


@pytest.mark.parametrize("page", ["README.md", "fine-tuning.md"])
def test_the_commands_for_tools_make_jobs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = commands(page)
    assert len(lines) == 3
    for line in lines:
        options = parse(build_parser(), shlex.split(line))
        spec = request_of(options).load(brings_project=False)[0].job.spec
        assert spec.workers > 1 and spec.restart_strategy == "InPlace" and spec.auto_resume


def test_the_sharded_head_trains():
    exec(blocks("techniques.md", "python")[1], names := {})
    state = state_of(names["build"], steps=100, optimizer={"name": "adam", "lr": 0.01})
    state.registry.assign(Place())
    take_steps(state, 100)
    assert state.counters.metrics["accuracy"] > 0.5


def with_fsdp(group):
    exec(blocks("techniques.md", "python")[0], names := {})
    fields = {"steps": 40, "optimizer": {"name": "adam", "lr": 0.01}, "strategy": {"name": "fsdp"}}
    state = state_of(names["build"], group=group, **fields)
    return take_steps(state, 40, group)[-1].agreed.metrics["accuracy"]


def test_the_model_on_the_meta_device_trains():
    assert min(on_ranks(2, with_fsdp)) > 0.9


def test_the_moving_average_follows_the_model():
    data = torch.utils.data.TensorDataset(torch.randn(64, 2), torch.randint(2, (64,)))
    names = vars(swa_utils) | {"lockstep": api, "model": torch.nn.Linear(2, 2), "data": data}
    exec(blocks("recipes.md", "python")[1], names)
    take_steps(state_of(lambda: names["recipe"]), 3)
    assert names["ema"].n_averaged == 3


def batches_of(snippet, **names):
    """The indices in each batch of one epoch over 320 samples."""
    names |= {"lockstep": api, "math": math, "torch": torch, "train": range(320)}
    exec(snippet, names := names | {"model": torch.nn.Linear(1, 1)})
    seen = []
    names["recipe"].loss = lambda model, batch: seen.append(batch) or model.bias.sum()
    take_steps(state_of(lambda: names["recipe"], batchSize=32), 10)
    return torch.stack(seen)


def test_the_samplers_balance_classes_and_bucket_lengths():
    weighted, bucketed = blocks("data.md", "python")
    labels, lengths = (torch.arange(320) < 16).long(), torch.arange(320) % 10
    assert 0.4 < labels[batches_of(weighted, labels=labels)].float().mean() < 0.6
    batches = batches_of(bucketed, lengths=lengths)
    assert len(batches.unique()) == 320 and not lengths[batches].float().std(1).any()


def test_a_loop_of_your_own_trains_under_plain_python():
    before = """
import torch, lockstep
points = torch.randn(64, 2)
data = torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
sampler, epochs = torch.utils.data.DistributedSampler(data, 1, 0), 20
loader, model = torch.utils.data.DataLoader(data, 16, sampler=sampler), torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
"""
    after = "print(run.step, run.epoch, bool(loss < 0.5))"
    program = before + blocks("scripts.md", "python")[0] + after
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "80 20 True\n"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
