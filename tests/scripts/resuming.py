"""A script that resumes from the newest of its framework's own checkpoints, and keeps only that.

Its arguments are the framework, and how many steps each training goes to. Nothing in it knows of
Lockstep. The learning rate stays as the first checkpoint has it, and not as the script builds it.
"""

import os
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

import faults

os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # transformers 4.57 cannot load to cpu:0
OUTPUT = Path(os.environ.get("OUTPUT", "output"))
POINTS = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
ROWS = [{"inputs": point, "labels": point[:3].argmax()} for point in POINTS]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 3))

    def forward(self, inputs, labels):
        return {"loss": nn.functional.cross_entropy(self.net(inputs), labels)}


def with_transformers(steps):
    import transformers

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            faults.at("forward", state.global_step + 1)

    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        OUTPUT,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant_with_warmup",
        learning_rate=0.01,
        warmup_steps=2,
        logging_steps=3,
        save_steps=4,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(Net(), arguments, train_dataset=ROWS, callbacks=[Faults()])
    trainer.train(resume_from_checkpoint=any(OUTPUT.glob("checkpoint-*")))
    logged = [[one["loss"], one["grad_norm"]] for one in trainer.state.log_history if "loss" in one]
    return trainer.model.state_dict() | {"logged": torch.tensor(logged)}


def with_lightning(steps):
    import lightning.pytorch as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.scale = Net(), 1.0

        def on_load_checkpoint(self, checkpoint):
            self.scale = 1 / checkpoint["global_step"]

        def training_step(self, batch):
            faults.at("forward", self.global_step + 1)
            return self.net(**batch)["loss"] * self.scale

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
            warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2)
            return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=os.environ["LOCAL_WORLD_SIZE"],
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=steps,
        callbacks=L.callbacks.ModelCheckpoint(OUTPUT, every_n_train_steps=4),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(ROWS, 4, shuffle=True)
    trainer.fit(model := Module(), loader, ckpt_path=max(OUTPUT.glob("*.ckpt"), default=None))
    return model.state_dict()


for number, steps in enumerate(map(int, sys.argv[2:])):
    if number and faults.RANK == 0:
        shutil.copytree(OUTPUT, "first")
    if number:
        torch.distributed.barrier()
    results = globals()[f"with_{sys.argv[1]}"](steps)
    torch.distributed.barrier()
if faults.RANK == 0:
    torch.save(results, os.environ.get("WEIGHTS", "model.pt"))
