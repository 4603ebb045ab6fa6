"""Tries six learning rates, stops the trials that fall behind, and downloads the best model.

Each trial is a job on the cluster, or with --local on this machine.
"""

import sys
from pathlib import Path

import optuna

from lockstep_client import Client

HERE = Path(__file__).parent
client = Client(local="--local" in sys.argv)


def objective(trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    job = client.submit(HERE / "train.py", args=["--lr", lr], files=HERE)
    trial.set_user_attr("job", job.name)
    reported = 0
    for status in job.watch():
        if status.progress and status.progress.loss is not None:
            # A status shows only some of the steps, and a pruner compares trials at the same one.
            for step in range(reported + 1, status.progress.step + 1):
                trial.report(status.progress.loss, step)
            reported = status.progress.step
        if not status.finished and trial.should_prune():
            job.delete()
            raise optuna.TrialPruned
    if status.state != "Succeeded":
        raise RuntimeError(f"{job.name}: {status.message}")
    return status.progress.loss


pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=10)
study = optuna.create_study(pruner=pruner, sampler=optuna.samplers.TPESampler(seed=0))
study.enqueue_trial({"lr": 0.02})
study.optimize(objective, n_trials=6, n_jobs=2)

print(*(f"{trial.params['lr']:.4f} {trial.state.name}" for trial in study.trials), sep="\n")
client.job(study.best_trial.user_attrs["job"]).download("best", only=["model.pt"])
