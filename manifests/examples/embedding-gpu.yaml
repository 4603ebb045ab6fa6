# Face embeddings on 8 GPUs, with ArcFace's usual settings and a fifth of the classes at each step.
# The claim holds aligned faces in train/ and val/, each with a folder for each person.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: faces
spec:
  gpusPerWorker: 8
  resources:
    requests: {cpu: 64, memory: 256Gi}
  mounts:
    - {claimName: faces, mountPath: /data, readOnly: true}
  storage: {claimName: runs}
  train:
    recipe: embedding
    params: {model: resnet50, data: /data, features: 512, sample_rate: 0.2, augment: false}
    epochs: 20
    batchSize: 1024
    precision: bf16
    loaderWorkers: 6
    clipGradNorm: 5
    optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weightDecay: 5e-4}
    schedule: {name: linear, warmupEpochs: 1}
    evaluate:
      best: {metric: pairAccuracy}
