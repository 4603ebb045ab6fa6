"""Finding out why: a debugger, the profiler, and where a step's time goes."""

import json

from tests.harness.jobs import manifest, with_recipe
from tests.harness.local import lockstep, same_bits

STOPS = """
def build():
    def on_step(context):
        if context.step == 3 and os.environ["WORLD_SIZE"] == "1":
            breakpoint()
    return recipe(on_step=on_step)
"""


def test_a_recipe_stops_at_its_breakpoint_and_then_trains_as_usual(start, tmp_path):
    spec = with_recipe(STOPS, steps=5)
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(**spec)))
    usual = start(spec | {"workers": 1})
    typed = "p context.step * 111\nc\n"
    done = lockstep("run", "job.yaml", "--debug", "--output=debug", cwd=tmp_path, input=typed)
    assert done.returncode == 0 and "(Pdb) 333" in done.stdout, done.stderr
    assert "use lockstep run --debug" in usual.finish().log
    assert same_bits(usual.weights(), usual.weights(tmp_path / "debug/model.pt"))


def test_a_script_stops_at_its_breakpoint(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\nsize = os.environ['WORLD_SIZE']\nbreakpoint()\npass"
    )
    done = lockstep("run", "train.py", "--workers=4", "--debug", cwd=tmp_path, input="p size\nc\n")
    assert done.returncode == 0 and "(Pdb) '1'" in done.stdout, done.stderr


def test_a_slow_data_set_shows_in_the_step_time_and_in_the_trace(start):
    slow = """
    import time

    class Slow(torch.utils.data.Subset):
        def __getitems__(self, indices):
            time.sleep(0.1)
            return super().__getitems__(indices)

    def build():
        return recipe(train_data=Slow(digits().train, range(1000)))
    """
    run = start(with_recipe(slow, steps=20, profileAtStep=10)).finish()
    phases = run.status["progress"]["phaseSeconds"]
    assert phases["data"] > 0.05 and "a step takes " in run.log
    for rank in range(2):
        trace = json.loads((run.output / f"profile/step-10-rank-{rank}.pt.trace.json").read_text())
        assert sum(event["name"] == "aten::addmm" for event in trace["traceEvents"]) == 5
