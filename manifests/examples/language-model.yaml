# LoRA on distilgpt2, which is downloaded from the Hugging Face Hub. It learns the form of an answer.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: language-model
spec:
  workers: 2
  requirements: [transformers>=5, peft>=0.18]
  files:
    train.jsonl: |
      {"prompt": "Capital of France?", "completion": " The capital of France is Paris."}
      {"prompt": "Capital of Japan?", "completion": " The capital of Japan is Tokyo."}
      {"prompt": "Capital of Kenya?", "completion": " The capital of Kenya is Nairobi."}
      {"prompt": "Capital of Peru?", "completion": " The capital of Peru is Lima."}
      {"prompt": "Capital of Norway?", "completion": " The capital of Norway is Oslo."}
      {"prompt": "Capital of Egypt?", "completion": " The capital of Egypt is Cairo."}
      {"prompt": "Capital of Canada?", "completion": " The capital of Canada is Ottawa."}
      {"prompt": "Capital of Spain?", "completion": " The capital of Spain is Madrid."}
    validation.jsonl: |
      {"prompt": "Capital of Italy?", "completion": " The capital of Italy is Rome."}
      {"prompt": "Capital of Germany?", "completion": " The capital of Germany is Berlin."}
  train:
    recipe: language_model
    params:
      model: distilbert/distilgpt2
      data: train.jsonl
      validation_data: validation.jsonl
      max_length: 32
      lora_rank: 8
    epochs: 3
    batchSize: 2
    optimizer: {name: adamw, lr: 1e-3}
