"""The Trainer on distilgpt2 with dropout, accumulation, evaluation and random augmentation."""

import os
import sys

import torch
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import faults

SENTENCE = torch.tensor([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13])


class Faults(TrainerCallback):
    has_stepped = False

    def on_step_begin(self, args, state, control, **_):
        faults.at("forward", state.global_step + 1)

    def on_optimizer_step(self, args, state, control, **_):
        self.has_stepped = True
        faults.at("update", state.global_step + 1)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs and self.has_stepped:
            faults.committed(state.global_step)
            faults.at("commit", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        faults.at("epoch", state.global_step)

    def on_train_end(self, args, state, control, **_):
        faults.at("end", state.global_step)


class Rolled(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return SENTENCE.roll(index + int(torch.randint(2, ())))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Rolled().__getitem__, range(30))


def collate(rows):
    tokens = torch.stack(rows)
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.1, -100)}


transformers.set_seed(0)
if "--tiny" in sys.argv:
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 100}
    shape |= {"bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    SENTENCE %= 100
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    model.transformer.h[-1].attn.requires_grad_(True)
data = Stream() if "--stream" in sys.argv else Rolled()
arguments = TrainingArguments(
    output_dir=os.environ.get("LOCKSTEP_RUN_DIR", "output"),
    max_steps=int(os.environ.get("STEPS", 13)),
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    learning_rate=0.001,
    eval_strategy="epoch",
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(
    model, arguments, collate, train_dataset=data, eval_dataset=[SENTENCE] * 3, callbacks=[Faults()]
)
if "--unchanged" in sys.argv:
    trainer.train()
else:
    from lockstep.integrations.transformers import resume

    loss = trainer.train(resume_from_checkpoint=resume(trainer)).training_loss
    print(f"training loss {loss}")
if trainer.is_world_process_zero():
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    logged = [entry["step"] for entry in trainer.state.log_history if "loss" in entry]
    torch.save(
        weights | {"evaluated": torch.tensor(evaluated), "logged": torch.tensor(logged)},
        os.environ.get("WEIGHTS", "model.pt"),
    )
