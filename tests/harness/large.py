"""The jobs of `tests/scripts/large.py`, and what they log."""

from tests.harness.jobs import train
from tests.harness.tools import ROOT

SOURCE = ROOT / "tests/scripts/large.py"
KINDS = "script", "recipe"


def spec(kind, mebibytes, steps=10**9, save_seconds=10**6, workers=2, python="python3", **fields):
    common = {"workers": workers, "files": {"large.py": SOURCE.read_text()}}
    if kind == "script":
        command = [python, "large.py", str(mebibytes), str(steps), str(save_seconds)]
        return common | {"command": command, "restartStrategy": "InPlace"}
    settings = train(
        recipe="large:build",
        params={"mebibytes": mebibytes},
        batchSize=4,
        steps=steps,
        optimizer={"name": "adamw", "lr": 1e-6},
        checkpoint={"everySeconds": save_seconds},
    )
    return common | {"train": settings | fields}


def logged(folder, name):
    """Each process's values, by its id."""
    found = {}
    for line in (folder / name).read_text().splitlines() if (folder / name).exists() else ():
        pid, *values = line.split()
        found.setdefault(int(pid), []).append(float(values[-1]))
    return found


def sums(folder):
    """Checksums of the ranks' final weights."""
    return sorted({value for values in logged(folder, "sums").values() for value in values})
