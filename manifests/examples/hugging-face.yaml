# The Hugging Face Trainer teaches a tiny GPT-2 to count. On a cluster, name an image that has
# transformers and accelerate.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: hugging-face
spec:
  workers: 2
  restartStrategy: InPlace
  command: [python, train.py]
  files:
    train.py: |
      import torch
      from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

      config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
      data = [{"input_ids": row, "labels": row} for row in torch.arange(16_000).view(-1, 16) % 50]
      args = TrainingArguments(max_steps=500, learning_rate=0.003, use_cpu=not torch.cuda.is_available())
      trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=data)
      trainer.train()
      trainer.save_model("model")
