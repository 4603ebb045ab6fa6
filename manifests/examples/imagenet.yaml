# ResNet-50 on 16 GPUs, with the settings of Goyal et al., "Accurate, Large Minibatch SGD" (2017).
# The claim holds train/ and val/, each with a folder for each class.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: imagenet
spec:
  workers: 2
  gpusPerWorker: 8
  resources:
    requests: {cpu: 64, memory: 256Gi}
  mounts:
    - {claimName: imagenet, mountPath: /data, readOnly: true}
  storage: {claimName: runs}
  train:
    recipe: classifier
    params: {model: resnet50, data: /data}
    epochs: 90
    batchSize: 2048
    precision: bf16
    loaderWorkers: 8
    optimizer: {name: sgd, lr: 0.8, momentum: 0.9, nesterov: true, weightDecay: 1e-4}
    schedule: {name: multistep, warmupEpochs: 5, startRatio: 0.125, milestoneEpochs: [30, 60, 80]}
