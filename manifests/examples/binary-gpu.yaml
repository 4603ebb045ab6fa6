# A fully binary ResNet-20 on one GPU, for images of 32 pixels such as CIFAR-10's.
# The claim holds train/ and val/, each with a folder for each class.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: binary-cifar
spec:
  gpusPerWorker: 1
  resources:
    requests: {cpu: 8, memory: 16Gi}
  mounts:
    - {claimName: cifar, mountPath: /data, readOnly: true}
  storage: {claimName: runs}
  train:
    recipe: binary
    params: {data: /data, blocks: 3, first_steepness: 0.001}
    epochs: 400
    batchSize: 128
    loaderWorkers: 6
    optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weightDecay: 1e-4}
    schedule: {name: cosine}
