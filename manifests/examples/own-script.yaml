# A script with its own loop runs as it would under torchrun. Any failure restarts all workers.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: own-script
spec:
  workers: 2
  processesPerWorker: 2
  command: [torchrun, train.py]
  files:
    train.py: |
      import torch
      import torch.distributed as dist

      import lockstep

      dist.init_process_group("gloo")
      model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
      optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
      for step in range(1, 501):
          inputs = torch.randn(32, 8)
          loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
          optimizer.zero_grad()
          loss.backward()
          optimizer.step()
          lockstep.report(step=step, total_steps=500, loss=loss)
      dist.destroy_process_group()
