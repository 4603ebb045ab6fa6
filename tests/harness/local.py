"""Runs the real `lockstep run` command, and looks at the processes that it starts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.harness import web
from tests.harness.jobs import manifest
from tests.harness.tools import ROOT
from tests.harness.waiting import free_port, wait_for

LOCKSTEP = str(Path(sys.executable).with_name("lockstep"))
_FROM_SOURCE = sys.executable, "-P", "-m", "lockstep_cli"


def python_path(*first, root=ROOT):
    """With the sources, so that a run needs no installed Lockstep."""
    sources = [root, *(root / name for name in ("api", "operator", "trainer", "cli"))]
    return os.pathsep.join(map(str, [*first, *sources, *filter(None, [os.getenv("PYTHONPATH")])]))


def lockstep(*arguments, **options):
    return subprocess.run(
        [LOCKSTEP, *map(str, arguments)], capture_output=True, text=True, **options
    )


class Run:
    def __init__(self, folder, spec, *, output=None, env=None, arguments=(), prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.output, self.port = output or folder / "run", free_port()
        self._id = uuid.uuid4().hex
        self._stdout, self._stderr = folder / f"{self._id}.json", folder / f"{self._id}.log"
        (folder / "job.yaml").write_text(json.dumps(manifest(**spec)))
        options = [f"--output={self.output}", f"--metrics-port={self.port}", "--json"]
        # One thread, so that bits do not depend on how many processes share the machine.
        ours = {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1", "TEST_RUN_ID": self._id}
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*prefix, *_FROM_SOURCE, "run", "job.yaml", *options, *arguments],
                cwd=folder,
                env=os.environ | ours | (env or {}),
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._stderr.read_text()

    @property
    def status(self):
        return json.loads(self._stdout.read_text())["status"]

    def finish(self, code=0, timeout=240):
        self.wait_for(lambda: self.process.poll() is not None, "the run to end", timeout)
        assert self.process.returncode == code, self.log
        return self

    def wait_for(self, check, what, timeout=120):
        def checked():
            ended = self.process.poll() is not None
            value = check()
            assert value or not ended, f"the run ended before {what}\n{self.log}"
            return value

        return wait_for(checked, what, timeout, lambda: f"{self.log}\n{self.report()}")

    def report(self):
        return json.loads(web.get(self.port, "/report")[1] or "{}")

    def metrics(self):
        return web.Metrics(web.get(self.port, "/metrics")[1])

    def step(self):
        return self.report().get("progress", {}).get("step", 0)

    def wait_for_step(self, step):
        self.wait_for(lambda: self.step() >= step, f"step {step}")

    def processes(self):
        """All that descend from this run, orphans included, found by their inherited mark."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_RUN_ID") == self._id:
                    found.append(process)
        return found

    def agents(self):
        """By the worker's index."""
        found = {}
        for process in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error, KeyError):
                found[int(process.environ()["NODE_RANK"])] = process
        return found

    def ranks(self, worker):
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            family = self.agents()[worker].children(recursive=True)
            return [process for process in family if process.name().startswith("trainer-rank")]
        return []

    def kill_everything(self):
        """Stops them all first, so that none sees another die."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process.poll() is None or self.processes():
            self.kill_everything()

    def history(self):
        return [
            json.loads(line) for line in (self.output / "history.jsonl").read_text().splitlines()
        ]

    def weights(self, name="model.pt"):
        import torch

        return torch.load(self.output / name, weights_only=True)


def same_bits(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)
