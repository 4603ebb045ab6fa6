# Accelerate, with the best loss in a plain variable. On a cluster, name an image that has accelerate.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: accelerate
spec:
  workers: 2
  restartStrategy: InPlace
  command: [python, train.py]
  files:
    train.py: |
      import os, torch, lockstep
      from accelerate import Accelerator
      from torch import nn

      accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
      torch.manual_seed(0)
      points = torch.randn(6400, 2, device=accelerator.device)
      labels = (points[:, 0] > 0) * 2 + (points[:, 1] > 0)
      net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 4))
      loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(points, labels), 16, shuffle=True)
      model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1), loader)
      best = float("inf")

      run = lockstep.resume(model, optimizer)
      for epoch in range(run.epoch, 10):
          for inputs, targets in run.batches(loader):
              with accelerator.accumulate(model):
                  accelerator.backward(loss := nn.functional.cross_entropy(model(inputs), targets))
                  optimizer.step()
                  optimizer.zero_grad()
              if accelerator.sync_gradients:
                  run.commit(loss=loss, total_steps=1000)
          score = nn.functional.cross_entropy(net(points), labels).item()
          if accelerator.is_main_process and score < best:
              best = score
              torch.save(net.state_dict(), os.environ["LOCKSTEP_RUN_DIR"] + "/model.pt")
      accelerator.end_training()
