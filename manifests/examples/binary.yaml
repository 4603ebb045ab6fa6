# A ResNet-8 with binary weights and activations, on the handwritten digits.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: binary
spec:
  workers: 2
  train:
    recipe: binary
    params: {data: digits, blocks: 1}
    epochs: 20
    batchSize: 64
    optimizer: {name: adam, lr: 5e-3}
    schedule: {name: cosine}
