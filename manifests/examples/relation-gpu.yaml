# The full network on 8 GPUs, with the settings of Jahrens and Martinetz (arXiv:2003.11608).
# The claim holds one regime of DeepMind's PGM data, which are for non-commercial research only.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: relation-pgm
spec:
  gpusPerWorker: 8
  resources:
    requests: {cpu: 64, memory: 128Gi}
  mounts:
    - {claimName: pgm, mountPath: /data, readOnly: true}
  storage: {claimName: runs}
  train:
    recipe: relation
    params: {data: /data/neutral}
    epochs: 240
    batchSize: 512
    precision: bf16
    loaderWorkers: 6
    clipGradNorm: 10
    optimizer: {name: lamb, lr: 0.002, weightDecay: 0.2, biasDecayMultiplier: 0}
    schedule: {warmupEpochs: 8}
