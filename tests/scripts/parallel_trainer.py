"""An unchanged Trainer under `zero STAGE` or `fsdp VERSION`, which evaluates, saves and picks its
best model."""

import os
import sys

import on_cpus
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import faults

KIND, NUMBER, *OPTIONS = sys.argv[1:]


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        faults.at("forward", state.global_step + 1)

    def on_optimizer_step(self, args, state, control, **_):
        faults.at("update", state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        faults.committed(state.global_step)

    def on_log(self, args, state, control, **_):
        faults.at("commit", state.global_step)

    def on_train_end(self, args, state, control, **_):
        faults.at("end", state.global_step)


if KIND == "zero":
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    config = on_cpus.deepspeed_config(int(NUMBER), *OPTIONS) | dict.fromkeys(automatic, "auto")
    sharding = {"deepspeed": config, "bf16": "bf16" in OPTIONS}
else:
    on_cpus.allow_fsdp()
    config = {"version": int(NUMBER), "fsdp_version": int(NUMBER)}
    config["state_dict_type"] = "SHARDED_STATE_DICT"  # Accelerate gathers no whole one on CPUs
    sharding = {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
saves = {"save_steps": 4, "save_total_limit": 1, "load_best_model_at_end": "best" in OPTIONS}
arguments = TrainingArguments(
    output_dir=os.environ.get("OUTPUT", os.environ.get("LOCKSTEP_RUN_DIR", ".") + "/output"),
    max_steps=int(os.environ.get("STEPS", 12)),
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    learning_rate=0.001,
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=20,
    eval_strategy="steps",
    eval_steps=4,
    logging_steps=1,
    greater_is_better=True,  # so the best model is an early one
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
    **saves if {"best", "saves"} & set(OPTIONS) else {"save_strategy": "no"},
    **sharding,
)
transformers.set_seed(0)
shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 100, "n_positions": 16}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
)
model.transformer.wpe.requires_grad_("frozen" not in OPTIONS)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (30, 10))]
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:6], callbacks=[Faults()])
trainer.train(resume_from_checkpoint=os.environ.get("RESUME"))
assert trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
losses = [entry.get("loss", entry.get("eval_loss", 0)) for entry in trainer.state.log_history]
on_cpus.save_local_weights(trainer.model, losses=torch.tensor(losses))
