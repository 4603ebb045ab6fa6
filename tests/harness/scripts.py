"""Jobs that run the scripts of `tests/scripts` in place."""

import textwrap

from tests.harness.tools import ROOT

SCRIPTS = ROOT / "tests/scripts"
RANKS = 3


def spec(name, *arguments, workers=RANKS, ranks=RANKS, launcher="python", **fields):
    return {
        "restartStrategy": "InPlace",
        "workers": workers,
        "processesPerWorker": ranks // workers,
        "backoffLimit": 20,
        "command": [*launcher.split(), str(SCRIPTS / name), *arguments],
        "env": [{"name": "WEIGHTS", "value": "$(LOCKSTEP_RUN_DIR)/model.pt"}],
    } | fields


def inline(text, *launcher, **fields):
    """A job around a few lines of Python."""
    files = {"train.py": textwrap.dedent(text)} | fields.pop("files", {})
    command = list(launcher) or ["python", "train.py"]
    return {"restartStrategy": "InPlace", "command": command, "files": files} | fields
