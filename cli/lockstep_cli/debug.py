"""`lockstep run --debug`: one training process that has the terminal, so that pdb works."""

import os
import signal
import socket
import subprocess
from pathlib import Path

from lockstep.agent.hash_seed import fix_hash_seed
from lockstep_api.job import Assignment, Job
from lockstep_api.spec import Spec
from lockstep_cli import exit_codes
from lockstep_client.errors import UsageError
from lockstep_operator.local import adapt
from lockstep_operator.local.launcher import HOST
from lockstep_operator.local.workdir import WorkDir
from lockstep_operator.policy.environment import rendezvous_variables


def as_one_process(spec: Spec) -> Spec:
    one = {"workers": 1, "spares": 0, "min_workers": None, "processes_per_worker": 1}
    return spec.model_copy(update=one | {"gpus_per_worker": min(spec.gpus_per_worker, 1)})


def run_in_foreground(job: Job, workdir: WorkDir, run_folder: str, scratch: Path) -> int:
    with socket.create_server((HOST, 0)) as probe:
        master = HOST, probe.getsockname()[1]
    variables = rendezvous_variables(
        job.spec, index=0, incarnation=0, master=master, run_dir=run_folder
    ) | {"LOCAL_WORLD_SIZE": "1"}
    variables = adapt.with_env(job.spec, variables)
    if job.spec.command:
        command = [adapt.expand(word, variables) for word in job.spec.command]
    else:
        (file := scratch / "job.json").write_text(Assignment.of(job, durable=True).to_json())
        command = [workdir.python, "-P", "-m", "lockstep.rank.debug", str(file)]
    fix_hash_seed()
    env = adapt.machine_defaults(job.spec) | dict(os.environ) | variables
    try:
        process = subprocess.Popen(command, cwd=workdir.path, env=env | workdir.search_paths(env))
    except OSError as error:
        raise UsageError(f"spec.command: cannot start {command[0]}: {error.strerror}") from None
    # The terminal sends Ctrl-C to the process too, and a debugger has its own use for it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    if (code := process.wait()) in (-signal.SIGINT, -signal.SIGTERM):
        return exit_codes.INTERRUPTED
    # A script's exit codes are its own.
    return code if code >= 0 and job.spec.train else int(code != 0)
