# A script that reports, saves and resumes by itself, under restartStrategy: Recreate.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: hugging-face
spec:
  workers: 2
  command: [torchrun, train.py]
  files:
    train.py: |
      import os
      from pathlib import Path

      import torch
      import transformers as hf

      import lockstep

      RUN = Path(os.environ["LOCKSTEP_RUN_DIR"])


      class Report(hf.TrainerCallback):
          def on_step_end(self, args, state, control, **_):
              lockstep.report(step=state.global_step, total_steps=state.max_steps, epoch=state.epoch)

          def on_log(self, args, state, control, logs, **_):
              lockstep.report(validation_loss=logs.get("eval_loss"), **logs)

          def on_save(self, args, state, control, **_):
              # A kill can leave half a checkpoint, so one counts only once all ranks have saved.
              torch.distributed.barrier()
              (RUN / f"checkpoint-{state.global_step}" / "whole").touch()


      hf.set_seed(0)
      rows = (torch.arange(50)[:, None] + torch.arange(16)) % 50
      data = [{"input_ids": row, "labels": row} for row in rows.repeat(20, 1)]
      config = hf.GPT2Config(
          vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
      )
      arguments = hf.TrainingArguments(
          output_dir=RUN,
          max_steps=500,
          learning_rate=0.003,
          logging_steps=10,
          save_steps=50,
          save_total_limit=2,
          use_cpu=not torch.cuda.is_available(),
          disable_tqdm=True,
          report_to="none",
      )
      trainer = hf.Trainer(
          hf.GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Report()]
      )
      saved = [mark.parent for mark in RUN.glob("checkpoint-*/whole")]
      newest = max(saved, key=lambda folder: int(folder.name.split("-")[1]), default=None)
      if newest:
          print(f"resuming from {newest}")
      trainer.train(resume_from_checkpoint=newest and str(newest))
      trainer.save_model(RUN / "model")
