"""A recipe with dropout, batch norm and an EMA, which hurts itself as $FAULTS/faults.json says."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import lockstep
from lockstep.nn import MagFace, ShardedMarginHead
from lockstep.protocol.heartbeat import Activity
from lockstep.recipes.data.arrays import digits
from lockstep.recipes.embedding import Embedder


def _inside(function):
    return any(
        frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _close_tcp_sockets():
    """As a firewall would that resets connections: every process lives, and none is to blame."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as one:
                one.shutdown(socket.SHUT_RDWR)


class Saboteur:
    """Part of the training state, so that it knows the step and sees saves and transfers."""

    def __init__(self):
        self.folder = Path(os.environ["FAULTS"]) if "FAULTS" in os.environ else None
        plan = json.loads((self.folder / "faults.json").read_text()) if self.folder else []
        self.faults, self.step, self.weight = dict(enumerate(plan)), 0, None

    def reach(self, when):
        rank = int(os.environ["RANK"]) if self.faults else None
        for number, fault in list(self.faults.items()):
            due = fault["step"] == self.step if fault.get("always") else fault["step"] <= self.step
            is_next = "after" not in fault or (self.folder / f"fired-{fault['after']}").exists()
            if (
                due
                and is_next
                and fault["when"] == when
                and fault.get("rank") in (None, rank)
                and self._claim(number)
            ):
                self._strike(fault)

    def _claim(self, number):
        if self.faults[number].get("always") or self.faults[number]["how"] == "slow":
            return True
        del self.faults[number]
        try:
            (self.folder / f"fired-{number}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _strike(self, fault):
        how = fault["how"]
        # Otherwise the first to strike may end the round before the others get here.
        while not all((self.folder / f"fired-{n}").exists() for n in fault.get("together", ())):
            time.sleep(0.001)
        if how == "raise":
            self._log("struck")
            raise (RuntimeError if "text" in fault else ValueError)(
                fault.get("text", "a planned fault")
            )
        if how == "flip a bit":
            self.weight().data.view(torch.int32)[3, 5] ^= 1 << fault["bit"]
            return
        if how == "close sockets":
            self._log("struck")
            _close_tcp_sockets()
            return
        if how == "exit":
            sys.exit(fault["code"])
        if how in ("sleep", "slow"):
            time.sleep(fault["seconds"])
            return
        if how == "await checkpoint":
            saved = f"checkpoints/step-{fault['saved']:09}*/manifest.json"
            while not list(Path(os.environ["LOCKSTEP_RUN_DIR"]).glob(saved)):
                time.sleep(0.01)
            return
        if how == "log heartbeat":
            with (self.folder / "heartbeats").open("a") as log:
                print(self._heartbeat().beat_at, file=log)
            return
        if how == "get stuck":
            with self._heartbeat().during(Activity.WAITING_FOR_PEERS):
                threading.Event().wait()
        if how == "lose worker":
            self._log("struck")
            os.killpg(os.getsid(0), signal.SIGKILL)  # its agent leads the session
        number = signal.SIGSTOP if how == "stop" else signal.SIGKILL
        if fault["when"] in ("soon", "saving"):
            threading.Timer(fault.get("delay", 0), self._signal, [number]).start()
        else:
            self._signal(number)

    @staticmethod
    def _heartbeat():
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return next(f.f_locals["link"].heartbeat for f in frames if f.f_code.co_name == "main")

    def _signal(self, number):
        self._log("struck")
        os.kill(os.getpid(), number)

    def _log(self, name):
        if self.folder:
            with (self.folder / name).open("a") as log:
                log.write(f"{os.getpid()} {self.step} {time.monotonic()} {os.environ['RANK']}\n")

    def watch_export(self, model):
        def before_state_dict(*_):
            if _inside("exported_weights") and _inside("_finish"):
                self.reach("finish")

        model.register_state_dict_pre_hook(before_state_dict)

    def commit(self, context):
        self.step = context.step
        self.reach("commit")
        self._log("commits")

    def state_dict(self):
        if _inside("read_committed") or _inside("note_idle"):
            self.reach("handing over")
            self.reach("sending")
        elif _inside("save"):
            self.reach("saving")
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]
        if _inside("from_snapshots"):
            self.reach("receiving")


def build(width=32, dropout=0.2, norm=True, sharded=False, average=True):
    saboteur, data = Saboteur(), digits()
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, width),
        nn.BatchNorm1d(width) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, 10),
    )
    saboteur.weight = lambda: next(model.parameters())
    if sharded:
        model = Embedder(model, ShardedMarginHead(10, 11, MagFace(), sample_rate=0.8))
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)) if average else None
    exported = ema if average else model
    saboteur.watch_export(exported)

    def loss(model, batch):
        logits = model(batch[0])
        saboteur.reach("forward" if model.training else "validation")
        if model.training:
            saboteur.reach("soon")
            logits.register_hook(lambda _: saboteur.reach("backward"))
        if sharded:
            return getattr(model, "module", model).head(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        return {"loss": torch.nn.functional.cross_entropy(logits, batch[1]), "accuracy": accuracy}

    def on_step(context):
        if average:
            ema.update_parameters(model)
        saboteur.commit(context)

    return lockstep.Recipe(
        model=model,
        train_data=data.train,
        validation_data=data.validation,
        loss=loss,
        on_step=on_step,
        state={"ema": ema, "saboteur": saboteur} if average else {"saboteur": saboteur},
        evaluation_model=ema if average else None,
    )
