# Fashion-MNIST (Zalando Research) from its four IDX files. The path is that of Debian's package
# dataset-fashion-mnist. On a cluster, put the files on the claim.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: fashion-mnist
spec:
  workers: 2
  mounts:
    - {claimName: fashion-mnist, mountPath: /usr/share/datasets/fashion-mnist, readOnly: true}
  train:
    recipe: classifier
    params: {model: cnn, data: /usr/share/datasets/fashion-mnist, dropout: 0.15}
    epochs: 6
    batchSize: 128
    labelSmoothing: 0.05
    optimizer: {name: adamw, lr: 0.003, weightDecay: 0.05}
    schedule: {name: cosine, warmupEpochs: 0.5}
