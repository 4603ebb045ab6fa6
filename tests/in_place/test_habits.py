"""A script that is killed at any point of a step ends as it does with no Lockstep in it."""

import json
import os

import pytest

from benchmarks.launch import torchrun
from tests.harness.habits import HABITS, Script
from tests.harness.scripts import inline

EVERYTHING = Script("everything", tuple(HABITS), "prefetcher", "epochs", stages=2)
DRAWN = [Script.draw(seed) for seed in range(1, int(os.environ.get("SCRIPTS", 41)))]
QUICK, LONG = [EVERYTHING, *DRAWN[:2]], DRAWN[2:]


def results(folder, script, ranks):
    return [json.loads((folder / f"{script.name}-{r}.json").read_text()) for r in range(ranks)]


def under_torchrun(folder, scripts):
    """All in one launch, which takes longer than they do."""
    for script in scripts:
        (folder / f"{script.name}.py").write_text(script.text(plain=True))
    (folder / "all.py").write_text(
        f"import os, runpy\nos.environ['RESULTS'] = {str(folder)!r}\n"
        + "".join(f"runpy.run_path({f'{folder / one.name}.py'!r})\n" for one in scripts)
    )
    with torchrun(folder, 2, folder / "all.py") as process:
        assert process.wait(280) == 0
    return {script: results(folder, script, 2) for script in scripts}


def under_lockstep(start, folder, script, ranks, kills):
    folder.mkdir()
    job = inline(script.text(plain=False), workers=ranks, backoffLimit=20)
    run = start(job, env={"RESULTS": str(folder), "KILLS": json.dumps(kills)}).finish()
    assert len(list(folder.glob("killed-*"))) == len(kills)
    assert run.status["stepsLost"] == 0 and "warning: " not in run.log, run.log
    return results(folder, script, ranks)


@pytest.fixture(scope="module")
def expected(request, tmp_path_factory):
    chosen = (getattr(item, "callspec", None) for item in request.session.items)
    scripts = [one.params["script"] for one in chosen if one and "script" in one.params]
    return under_torchrun(
        tmp_path_factory.mktemp("plain"), [s for s in scripts if s in QUICK + LONG]
    )


@pytest.mark.xdist_group("habits")
@pytest.mark.parametrize(
    "script",
    [*QUICK, *(pytest.param(script, marks=pytest.mark.soak) for script in LONG)],
    ids=lambda script: script.name,
)
def test_two_ranks_end_as_under_plain_torchrun(start, tmp_path, expected, script):
    kills = script.kills(2, 14 if script is EVERYTHING else 7)
    is_same = under_lockstep(start, tmp_path / "killed", script, 2, kills) == expected[script]
    assert is_same, f"{script} with {kills}"


@pytest.mark.parametrize(
    "drawn",
    [
        Script("workers", tuple(HABITS)[2:8], "persistent workers", workers_draw=True),
        *(
            pytest.param(Script(**vars(script) | {"workers_draw": True}), marks=pytest.mark.soak)
            for script in LONG[2:12]
        ),
    ],
    ids=lambda script: script.name,
)
def test_three_ranks_and_workers_that_draw_end_as_with_no_fault(start, tmp_path, drawn):
    calm = under_lockstep(start, tmp_path / "calm", drawn, 3, [])
    assert under_lockstep(start, tmp_path / "killed", drawn, 3, drawn.kills(3, 7)) == calm
