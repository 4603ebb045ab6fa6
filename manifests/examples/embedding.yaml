# Embeddings of the handwritten digits, with the ten classes of an ArcFace head split over two ranks.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: embedding
spec:
  processesPerWorker: 2
  train:
    recipe: embedding
    params: {model: cnn, data: digits, features: 32, margin_type: arcface, scale: 16}
    epochs: 20
    batchSize: 64
    optimizer: {name: adamw, lr: 2e-3}
    schedule: {name: cosine, warmupSteps: 20}
    evaluate:
      best: {metric: pairAccuracy}
