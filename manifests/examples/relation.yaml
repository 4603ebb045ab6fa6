# A narrow relation network on generated matrix puzzles. Guessing solves one in eight.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: relation
spec:
  workers: 2
  train:
    recipe: relation
    params: {data: generated, panel_size: 32, channels: 16, width: 32, layers: 2}
    steps: 400
    batchSize: 32
    clipGradNorm: 10
    optimizer: {name: lamb, lr: 0.02, weightDecay: 0.01, biasDecayMultiplier: 0, biasLrMultiplier: 0.1}
    schedule: {name: cosine, warmupSteps: 30}
    evaluate: {everySteps: 200}
