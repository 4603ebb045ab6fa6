# A script with its own loop runs as it would under torchrun. Any failure restarts all workers.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: own-script
spec:
  workers: 2
  processesPerWorker: 2
  command: [torchrun, hello.py]
  files:
    hello.py: |
      import torch
      import torch.distributed as dist

      dist.init_process_group("gloo")
      total = torch.tensor(dist.get_rank())
      dist.all_reduce(total)
      if dist.get_rank() == 0:
          print(f"the {dist.get_world_size()} ranks add up to {total}")
      dist.destroy_process_group()
