# Two ranks that train apart and merge their models every ten steps.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: bmuf
spec:
  processesPerWorker: 2
  train:
    recipe: classifier
    params: {model: cnn, data: digits}
    epochs: 30
    batchSize: 64
    strategy: {name: bmuf, syncEverySteps: 10}
    secondCopy: false  # it would make the ranks wait for each other at every step
    optimizer: {name: sgd, lr: 0.02, momentum: 0.9}
    schedule: {name: cosine, warmupSteps: 20}
