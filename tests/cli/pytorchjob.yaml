apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ranks
  labels: {team: vision}
spec:
  runPolicy:
    backoffLimit: 2
    cleanPodPolicy: None
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &template
        metadata:
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          volumes:
            - {name: scratch, emptyDir: {}}
          containers:
            - name: pytorch
              image: IMAGE
              command: [python, -c]
              args:
                - |
                  import os, torch, torch.distributed as dist
                  dist.init_process_group("gloo")
                  total = torch.tensor(dist.get_rank())
                  dist.all_reduce(total)
                  print(f"{dist.get_rank()} of {dist.get_world_size()}: {total}, {os.environ['LR']}")
                  dist.destroy_process_group()
              env:
                - {name: LR, value: "1e-3"}
              ports:
                - {name: pytorchjob-port, containerPort: 23456}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
              resources:
                requests: {cpu: 10m}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *template
