# A small convolutional network on the UCI handwritten digits, which ship with Lockstep.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: digits
spec:
  workers: 2
  train:
    recipe: classifier
    params: {model: cnn, data: digits}
    epochs: 30
    batchSize: 64
    optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
    schedule: {name: cosine, warmupSteps: 20}
