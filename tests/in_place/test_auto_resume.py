"""What `autoResume` does with a script's own checkpoints, and when it cannot protect a script."""

import inspect
import re

import pytest
import torch
import transformers

from benchmarks.launch import torchrun
from lockstep.integrations.transformers import internals
from lockstep.integrations.transformers.reporter import Reporter
from lockstep.script import auto_resume
from tests.harness import chaos, environments, scripts
from tests.harness.environments import in_matrix
from tests.harness.local import same_bits
from tests.harness.scripts import inline


@pytest.mark.parametrize(
    ("framework", "environment"),
    [
        ("transformers", None),
        in_matrix("transformers", "oldest"),
        in_matrix("lightning", None),
        in_matrix("lightning", "oldest"),
    ],
)
def test_a_scripts_own_checkpoint_counts_at_the_start_and_even_once_it_is_deleted(
    start, tmp_path, framework, environment
):
    """An epoch has six steps. The run begins from step 4, and step 8 replaces that checkpoint."""
    env, plain = environments.activated(environment), tmp_path / "plain"
    script = scripts.SCRIPTS / "resuming.py", framework, 4, 16
    with torchrun(plain, 2, *script, env=env, python="python") as process:
        assert process.wait(200) == 0
    faults = [chaos.fault(step, "forward", "kill", step % 2) for step in (6, 11, 14)]
    env |= chaos.arm(tmp_path / "faults", faults) | {"OUTPUT": str(plain / "first")}
    run = start(scripts.spec("resuming.py", framework, "16", workers=2), env=env).finish()
    assert (run.status["failures"], run.status["stepsLost"]) == (3, 0), run.log
    assert run.status["protection"]["protected"] and "warning: " not in run.log
    assert same_bits(run.weights(), torch.load(plain / "model.pt"))


UNSTEADY = """
    import os, pathlib, torch, transformers

    attempt = int(os.environ["LOCKSTEP_ATTEMPT"])

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.is_world_process_zero:
                print("attempt", attempt, "step", state.global_step + 1, flush=True)
            elif (attempt, state.global_step) == (0, 5):
                os.kill(os.getpid(), 9)

    rows = [{"inputs": torch.full([2], float(attempt + n))} for n in range(64)]
    arguments = transformers.TrainingArguments(
        "output", max_steps=8, per_device_train_batch_size=2, save_steps=3, use_cpu=True,
        disable_tqdm=True, report_to="none",
    )
    trainer = transformers.Trainer(Net(2, 1), arguments, train_dataset=rows, callbacks=[Steps()])
    try:
        trainer.train(resume_from_checkpoint=any(pathlib.Path("output").glob("checkpoint-*")))
    except Exception:
        if attempt:
            print("the script has caught an error")
        raise
"""


def test_a_recovery_that_would_be_inexact_goes_on_from_the_scripts_own_checkpoint(start):
    run = start(inline(UNSTEADY, workers=2, backoffLimit=1)).finish()
    steps = re.findall(r"attempt ([12]) step (\d)", run.log)
    assert steps == [("2", str(step)) for step in range(4, 9)]
    status = run.status
    assert (status["failures"], status["stepsLost"]) == (1, 2)
    assert status["lastFailure"]["reason"] == "Killed" and not status["protection"]["protected"]
    assert "no longer gives the same batch 5 of epoch 0" in status["protection"]["message"]
    assert run.log.count("not protected: ") == 1 and "has caught" not in run.log


SKIPPING = """
    import os, torch, transformers

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    for rate in (0.1, 0.2):
        if os.path.exists(f"{rate}.done"):
            continue
        arguments = transformers.TrainingArguments(
            "output", max_steps=2, learning_rate=rate, use_cpu=True, report_to="none",
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        model, rows = Net(1, 1), [{"inputs": torch.ones(1)}] * 32
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        print(f"rate {rate} {model.bias.item()}", flush=True)
        torch.distributed.barrier()
        if rate == 0.2 and os.environ["LOCKSTEP_ATTEMPT"] == "0":
            FAULT
        open(f"{rate}.done", "w").close()
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise ValueError", "a training with another learning rate"),
        pytest.param("raise torch.OutOfMemoryError", "ran out of memory", marks=pytest.mark.soak),
    ],
)
def test_a_script_that_skips_finished_work_never_gets_another_trainings_weights(
    start, fault, message
):
    run = start(inline(SKIPPING.replace("FAULT", fault), workers=2)).finish()
    found = re.findall(r"rate 0.2 (-?[.\d]+)", run.log)
    assert len(found) == 4 and len(set(found)) == 1
    assert message in run.status["protection"]["message"]


LIGHTNING = """
    import os, sys, lightning, torch
    from torch.utils.data import DataLoader

    class Stateful(DataLoader):
        def state_dict(self):
            return {}

        def load_state_dict(self, saved):
            pass

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batches = torch.nn.Linear(1, 1), 0

        def on_train_epoch_start(self):
            if self.trainer.is_global_zero:
                next(iter(self.trainer.train_dataloader))

        def training_step(self, batch):
            if (self.global_rank, self.global_step, os.environ["LOCKSTEP_ATTEMPT"]) == (1, 5, "0"):
                os.kill(os.getpid(), 9)
            self.batches += 1
            return self.net(torch.ones(1)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, logger=False,
        enable_progress_bar=False,
    )
    loader = eval(sys.argv[1])
    trainer.fit(model := Net(), loader)
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["loops"]["fit_loop"]
    print("took", model.batches, "saved", len(saved["state_dict"]), flush=True)
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("loader", "is_protected"),
    [("DataLoader(range(8))", True), ("[Stateful(range(8)), DataLoader(range(8))]", False)],
)
def test_lightning_may_start_its_own_ranks_and_read_its_loader(start, loader, is_protected):
    line = f"python train.py '{loader}'; exit $?"
    run = start(inline(LIGHTNING, "sh", "-c", line, processesPerWorker=2)).finish()
    assert run.log.count(f"took 8 saved {int(not is_protected)}") == 2
    status = run.status
    assert (status["failures"], status["protection"]["protected"]) == (1, is_protected)
    assert (status["stepsLost"] == 0) == is_protected and "is off" not in run.log


def test_a_loop_without_resume_is_told_so_at_its_first_step(start):
    text = """
    import time, torch

    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
    time.sleep(1000)
    """
    run = start(inline(text, workers=2))
    run.wait_for(lambda: "not protected: the script trains without" in run.log, "the warning")
    assert "call that, and run.commit" in run.report()["protection"]["message"]


@pytest.fixture
def trainer(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[])
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, None, rows)


@pytest.mark.parametrize(
    ("version", "is_too_old"), [("4.40.2", True), ("4.57.0.dev0", False), ("5.3.0", False)]
)
def test_an_old_version_is_named(monkeypatch, version, is_too_old):
    monkeypatch.setattr("transformers.__version__", version)
    said = auto_resume.too_old("transformers", "4.57")
    assert bool(said) == is_too_old and (not said or version in said)


def test_a_version_that_has_moved_a_private_name_is_named(monkeypatch):
    assert internals.unknown_loop() is None
    loop = inspect.unwrap(transformers.Trainer._inner_training_loop)
    names = tuple(name.replace("epochs_trained", "done") for name in loop.__code__.co_varnames)
    monkeypatch.setattr(loop, "__code__", loop.__code__.replace(co_varnames=names))
    assert "has no epochs_trained" in internals.unknown_loop()


def test_reporting_that_fails_lets_the_training_go_on(trainer, notices, monkeypatch):
    monkeypatch.setattr("lockstep.integrations.transformers.reporter.report", None)
    trainer.add_callback(Reporter(trainer))
    assert trainer.train().global_step == 2
    assert notices == ["warning: some metrics cannot be reported: TypeError in on_step_end"]


@pytest.mark.parametrize("environment", [in_matrix(None), in_matrix("oldest")])
def test_a_trainer_goes_on_in_mid_epoch_on_another_number_of_ranks(start, environment):
    text = """
    import os, torch, transformers

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            os.write(1, f"sample {inputs.item():.0f}\\n".encode())
            return {"loss": super().forward(inputs).mean()}

    arguments = transformers.TrainingArguments(
        "output", max_steps=int(os.environ["STEPS"]), num_train_epochs=1, use_cpu=True,
        per_device_train_batch_size=1, gradient_accumulation_steps=2, report_to="none",
    )
    rows = [{"inputs": torch.tensor([float(number)])} for number in range(24)]
    transformers.Trainer(Net(1, 1), arguments, train_dataset=rows).train()
    """
    env = environments.activated(environment)
    first = start(inline(text, workers=3), env=env | {"STEPS": "2"}).finish()
    second = start(inline(text, workers=2), env=env | {"STEPS": "5"}, output=first.output).finish()
    samples = re.findall(r"sample (\d+)", first.log + second.log)
    assert sorted(map(int, samples)) == list(range(24)), second.log
