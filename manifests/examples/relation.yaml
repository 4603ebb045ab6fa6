# A narrow relation network on generated matrix puzzles. Guessing solves one in eight.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: relation
spec:
  workers: 2
  train:
    recipe: relation
    params:
      data: generated
      panel_size: 32
      channels: 8
      width: 32
      layers: 2
      activation_penalty: 2e-5  # the default would hold up so short a run
    steps: 300
    batchSize: 32
    clipGradNorm: 10
    optimizer: {name: lamb, lr: 0.008, biasDecayMultiplier: 0, biasLrMultiplier: 0.1}
    schedule: {name: cosine, warmupSteps: 30}
    evaluate: {everySteps: 150}
