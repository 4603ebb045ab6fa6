"""Code that works in a plain script works in a recipe."""

import json
import os
import signal

import pytest
import torch

from lockstep import BadInput
from lockstep.training.evaluation import validation_batches
from tests.harness import plain
from tests.harness.jobs import paced, with_recipe
from tests.harness.local import lockstep
from tests.harness.ranks import state_of, take_steps
from tests.recipes import changing


def test_a_set_of_strings_has_one_order_in_every_worker_run_and_evaluation(
    start, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    spec = with_recipe(f"""
        def build():
            with open({str(tmp_path / "orders")!r}, "a") as log:
                log.write("".join(set("abcdefghijklmnop")) + "\\n")
            return recipe()
    """)
    run = start(spec).finish()
    start(spec, output=run.output).finish()
    (tmp_path / "own.py").write_text(spec["files"]["own.py"])
    assert lockstep("evaluate", run.output, "--files", tmp_path).returncode == 0
    orders = (tmp_path / "orders").read_text().split()
    assert (len(orders), len(set(orders))) == (5, 1)


@pytest.mark.parametrize("updated_in", ["score", "loss"])
def test_a_torchmetrics_object_computes_over_all_validation_data(start, updated_in):
    code = f"""
        from torchmetrics.classification import MulticlassAccuracy

        def build():
            metric, data = MulticlassAccuracy(10, average="micro"), digits().validation

            def loss(model, batch):
                logits = model(batch[0])
                if {updated_in == "loss"} and not model.training:
                    metric.update(logits, batch[1])
                hits = (logits.argmax(1) == batch[1]).float()
                return {{"loss": torch.nn.functional.cross_entropy(logits, batch[1]),
                         "accuracy": hits.mean()}}

            def score(model):
                if {updated_in == "score"}:
                    inputs, labels = torch.utils.data.default_collate(list(data))
                    metric.update(model(inputs), labels)
                value = metric.compute()
                metric.reset()
                return {{"micro": value}}

            return recipe(loss=loss, score=score)
    """
    scores = start(with_recipe(code, evaluate={"everySteps": 10})).finish().history()[-1]
    assert scores["metrics"]["validationMicro"] == pytest.approx(scores["validationAccuracy"])


@pytest.mark.parametrize(("end", "code"), [("success", 0), ("failure", 1), ("ctrl-c", 130)])
def test_exit_handlers_run_once_in_each_process(start, tmp_path, end, code):
    source = f"""
        def build():
            log = open({str(tmp_path / "ends")!r}, "a")
            atexit.register(lambda: log.write(os.environ["RANK"]))
            return recipe(on_step=lambda context: 1 / {end != "failure"})
    """
    spec = with_recipe(source, steps=10**6 if end == "ctrl-c" else 5) | {"backoffLimit": 0}
    run = start(spec)
    if end == "ctrl-c":
        run.wait_for_step(1)
        run.process.send_signal(signal.SIGINT)
    run.finish(code)
    ends = sorted((tmp_path / "ends").read_text())
    assert ends == ["0", "1"] or (end == "failure" and set(ends) == {"0", "1"})  # and successors


def test_a_model_that_the_recipe_compiles_is_saved_under_its_plain_names(start, tmp_path):
    spec = with_recipe(
        """
        def build():
            inner = torch.compile(torch.nn.Linear(64, 10), backend="eager")
            model = torch.nn.Sequential(torch.nn.Flatten(), inner)
            return recipe(model=torch.compile(model, backend="eager"))
        """,
        workers=1,
    )
    run = start(spec).finish()
    assert list(run.weights()) == list(run.weights("best.pt")) == ["1.weight", "1.bias"]
    (tmp_path / "own.py").write_text(spec["files"]["own.py"])
    scores = json.loads(lockstep("evaluate", run.output, "--files", tmp_path, "--json").stdout)
    assert scores["validationLoss"] == pytest.approx(run.history()[-1]["validationLoss"])


def test_sigterm_to_every_process_of_a_worker_is_a_disruption_that_saves(start):
    spec = paced(params={"seconds": 0.02}, workers=1)
    spec["train"]["loaderWorkers"] = 2
    run = start(spec)
    run.wait_for_step(5)
    step, agent = run.step(), run.agents()[0]
    for process in (agent, *agent.children(recursive=True)):
        os.kill(process.pid, signal.SIGTERM)
    run.wait_for(lambda: "resuming from the checkpoint" in run.log, "the successor")
    run.wait_for_step(run.step() + 5)
    run.process.terminate()
    status = run.finish(130).status
    assert (status["failures"], status["disruptions"], status.get("stepsLost", 0)) == (0, 1, 0)
    assert int(run.log.partition("from the checkpoint of step ")[2].split()[0]) >= step


def test_an_optimizer_may_compute_its_own_learning_rate_but_not_under_a_schedule():
    from transformers import Adafactor

    def build():
        return changing.recipe(optimizer=lambda model: Adafactor(model.parameters()))

    take_steps(state := state_of(build, batchSize=6, optimizer=None), 4)
    expected, _ = plain.plain_loop(build, 4, 6)
    plain.assert_close(state.model.state_dict(), plain.exported(expected))
    with pytest.raises(BadInput, match=r"no learning rate for spec\.train\.schedule"):
        state_of(build, optimizer=None, schedule={"name": "cosine"})


def test_threads_and_executors_finish_before_the_process_exits(start, tmp_path):
    code = f"""
        import concurrent.futures, threading, time

        def upload(name):
            time.sleep(2)
            pathlib.Path({str(tmp_path)!r}, name).touch()

        def on_step(context):
            if context.step == context.total_steps:
                threading.Thread(target=upload, args=["thread"]).start()
                concurrent.futures.ThreadPoolExecutor().submit(upload, "executor")

        def build():
            return recipe(on_step=on_step)
    """
    run = start(with_recipe(code, workers=1, steps=3)).finish()
    assert (tmp_path / "thread").exists() and (tmp_path / "executor").exists()
    assert "ending threads" not in run.log


def test_a_collective_that_one_rank_calls_alone_is_a_hang_with_its_line(start):
    code = """
        def on_step(context):
            if context.step == 5 and os.environ["RANK"] == "0":
                torch.distributed.barrier()  # alone

        def build():
            return recipe(on_step=on_step)
    """
    run = start(with_recipe(code) | {"hangTimeoutSeconds": 4, "backoffLimit": 0}).finish(1)
    failure = run.status["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("Hang", 0)
    assert "barrier()  # alone" in failure["message"] and "did not join" in failure["message"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (torch.distributed.get_rank, "runs before there is a process group"),
        (
            lambda: changing.recipe(optimizer=lambda model: torch.optim.LBFGS(model.parameters())),
            "LBFGS needs a closure",
        ),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_the_cause(build, message):
    with pytest.raises(BadInput, match=message):
        state_of(build, optimizer=None)


def test_stop_iteration_in_a_data_set_does_not_cut_the_validation_short():
    class Exhausted(list):
        def __getitem__(self, index):
            return super().__getitem__(index) if index < 7 else next(iter([]))

    data = Exhausted(changing.recipe().train_data)
    state = state_of(lambda: changing.recipe(validation_data=data), batchSize=6)
    with pytest.raises(RuntimeError, match="StopIteration in an evaluation, with samples 6, 7"):
        list(validation_batches(state, 0, 1))
