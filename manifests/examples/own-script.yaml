# A stock DDP loop with no epochs. With resume and commit, a fault costs it no step.
apiVersion: lockstep.dev/v1
kind: TrainingJob
metadata:
  name: own-script
spec:
  workers: 2
  restartStrategy: InPlace
  command: [python, train.py]
  files:
    train.py: |
      import os, torch, lockstep
      from torch import nn

      torch.distributed.init_process_group("gloo")
      net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 4))
      model = nn.parallel.DistributedDataParallel(net)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
      run = lockstep.resume(model, optimizer)
      while run.step < 3000:
          points = torch.randn(32, 2)
          loss = nn.functional.cross_entropy(model(points), (points[:, 0] > 0) * 2 + (points[:, 1] > 0))
          optimizer.zero_grad()
          loss.backward()
          optimizer.step()
          run.commit(loss=loss, total_steps=3000)
      if os.environ["RANK"] == "0":
          torch.save(net.state_dict(), os.environ["LOCKSTEP_RUN_DIR"] + "/model.pt")
      torch.distributed.destroy_process_group()
