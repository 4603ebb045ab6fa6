"""Strikes the faults of `$FAULTS/faults.json`, each once, and logs commits as `chaos` reads them.

The scripts beside it are users' scripts: they run on any Python that has torch.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["FAULTS"]) if "FAULTS" in os.environ else None
PLAN = json.loads((FOLDER / "faults.json").read_text()) if FOLDER else []
RANK = int(os.environ.get("RANK", 0))


def _log(name, step):
    if FOLDER:
        with open(FOLDER / name, "a") as file:
            file.write(f"{os.getpid()} {step} {time.monotonic()} {RANK}\n")


_computed = threading.Event()  # in no plain variable, which a restart would restore


def committed(step):
    """The lines after a commit run again if a fault comes in them, with no step computed."""
    if _computed.is_set():
        _log("commits", step)
    if not os.path.exists(os.environ.get("HURRY", "")):
        time.sleep(float(os.environ.get("PAUSE", 0)))


def wait_for_data():
    time.sleep(1000)


def _strike(number, how, step):
    try:
        (FOLDER / f"fired-{number}").touch(exist_ok=False)
    except FileExistsError:
        return
    _log("struck", step)
    if how == "raise":
        raise ValueError("a planned fault")
    if how == "hang":
        wait_for_data()
    if how == "exit":
        raise SystemExit(7)
    os.kill(os.getpid(), signal.SIGSTOP if how == "stop" else signal.SIGKILL)


def at(when, step):
    """`step` is the one that is under way, or that has just been committed."""
    if when == "forward":
        _computed.set()
    for number, fault in enumerate(PLAN):
        is_due = fault["rank"] == RANK and step >= fault["step"]
        if not is_due or (FOLDER / f"fired-{number}").exists():
            continue
        if fault["when"] == when:
            _strike(number, fault["how"], step)
        elif fault["when"] == "soon" and when == "forward":
            threading.Timer(fault["delay"], _strike, [number, fault["how"], step]).start()
    if when == "forward":
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
