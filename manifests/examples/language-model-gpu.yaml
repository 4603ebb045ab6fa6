# LoRA on a 7B model with 8 GPUs of 40 GB or more. The claim holds Parquet or JSON Lines files of chats:
# {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: language-model-7b
spec:
  workers: 2
  gpusPerWorker: 4
  requirements: [transformers>=5, peft>=0.18, pyarrow]
  resources:
    requests: {cpu: 16, memory: 128Gi}
  mounts:
    - {claimName: chats, mountPath: /data, readOnly: true}
    # So that a replacement pod does not download the model again.
    - {claimName: runs, subPath: hub-cache, mountPath: /cache}
  env:
    - {name: HF_HOME, value: /cache}
  storage: {claimName: runs}
  train:
    recipe: language_model
    params:
      model: Qwen/Qwen2.5-7B-Instruct
      data: /data
      max_length: 2048
      lora_rank: 16
      base_dtype: bfloat16
      gradient_checkpointing: true
    epochs: 3
    batchSize: 32
    microBatchSize: 2
    precision: bf16
    optimizer: {name: adamw, lr: 2e-4}
    schedule: {name: cosine, warmupSteps: 20}
    clipGradNorm: 1
