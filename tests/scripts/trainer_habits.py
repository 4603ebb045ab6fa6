"""The Trainer with a callback's average, a subclass's reference model and buffered batch, a second
`train()` and a second Trainer. With `--unchanged` it has no Lockstep in it."""

import copy
import os
import sys

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

import faults

if "--unchanged" in sys.argv:
    resume = lambda trainer: None  # noqa: E731
else:
    from lockstep.integrations.transformers import resume

steps_before = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 400), nn.Dropout(0.2), nn.Linear(400, 3))

    def forward(self, inputs, labels):
        logits = self.net(inputs)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Average(TrainerCallback):
    weights = None

    def on_step_begin(self, args, state, control, **_):
        faults.at("forward", steps_before + state.global_step + 1)

    def on_optimizer_step(self, args, state, control, **_):
        faults.at("update", steps_before + state.global_step + 1)

    def on_step_end(self, args, state, control, model, **_):
        now = {name: value.clone() for name, value in model.state_dict().items()}
        self.weights = {name: (self.weights or now)[name].lerp(now[name], 0.1) for name in now}

    def on_prediction_step(self, args, state, control, **_):
        faults.at("epoch", steps_before + state.global_step)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            faults.committed(steps_before + state.global_step)

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.weights)


class Anchored(Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reference, self.calls, self.held = copy.deepcopy(self.model).eval(), 0, None

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs)
        if self.calls % 4 == 0:
            self.held = inputs
            self.reference.load_state_dict(self.model.state_dict())
        self.calls += 1
        anchor = self.reference(**self.held)["logits"].detach()
        output = model(**self.held)
        return output["loss"] + nn.functional.mse_loss(output["logits"], anchor)


def rows(count):
    return [{"inputs": point, "labels": point[:3].argmax()} for point in torch.randn(count, 8)]


def settings(steps):
    return TrainingArguments(
        os.environ.get("LOCKSTEP_RUN_DIR", "output"),
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=5,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )


set_seed(0)
model, held_out, logged = Net(), rows(8), []
trainer = Anchored(model, settings(10), None, rows(56), held_out, callbacks=[Average()])
logged.append(trainer.train(resume_from_checkpoint=resume(trainer)).training_loss)
steps_before, trainer.train_dataset = 10, rows(40)
logged.append(trainer.train().training_loss)
logged += [entry.get("eval_loss", entry.get("loss", 0)) for entry in trainer.state.log_history]
steps_before = 20
model, first = Net(), model
model.net[0].load_state_dict(first.net[0].state_dict())
trainer = Trainer(model, settings(10), None, rows(48), held_out, callbacks=[Average()])
trainer.train(resume_from_checkpoint=resume(trainer))
logged += [entry.get("eval_loss", entry.get("loss", 0)) for entry in trainer.state.log_history]
faults.at("end", 30)
if trainer.is_world_process_zero():
    results = model.state_dict() | {"logged": torch.tensor(logged, dtype=torch.float64)}
    torch.save(results, os.environ.get("WEIGHTS", "model.pt"))
torch.distributed.barrier()
