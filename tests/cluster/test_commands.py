"""Other people's programs, unchanged."""

import re

from tests.harness.jobs import manifest, source
from tests.harness.kube import attempt_of

FILES = source("all_reduce")


def lines(job):
    return sorted(re.findall("rank .*threads \\d+", "".join(map(job.namespace.logs, job.pods()))))


def test_a_plain_script_all_reduces_and_a_dead_rank_restarts_all(namespace):
    sidecar = {"name": "sidecar", "image": "", "command": ["sleep", "infinity"]}
    spec = {"workers": 2, "files": FILES, "command": ["python", "all_reduce.py"]}
    job = namespace.submit(manifest(env=[{"name": "DIE", "value": "0:1"}], **spec))
    status = job.wait_status(state="Succeeded", failures=1, disruptions=0)

    assert status["lastFailure"]["rank"] == 1
    assert "ValueError: the first to fall" in status["lastFailure"]["message"]
    assert [attempt_of(pod) for pod in job.pods()] == [1, 0, 1]
    assert set(lines(job)) == {f"rank {rank} of 2: sum 3, threads 1" for rank in (0, 1)}

    template = {"spec": {"containers": [sidecar | {"image": status["image"]}]}}
    namespace.submit(manifest("sidecar", command=["true"], template=template)).wait_status(
        state="Succeeded"
    )


def test_a_bare_torchrun_gets_ranks_0_to_3_and_the_pods_threads(namespace):
    resources = {"limits": {"cpu": 1}, "requests": {"cpu": "10m"}}
    spec = {"workers": 2, "processesPerWorker": 2, "files": FILES, "resources": resources}
    job = namespace.submit(manifest(command=["torchrun", "all_reduce.py"], **spec))
    job.wait_status(state="Succeeded", failures=0)
    assert lines(job) == [f"rank {rank} of 4: sum 10, threads 1" for rank in range(4)]


def test_torchrun_with_c10d_and_a_second_port_on_worker_0(namespace):
    greet = """
import os, socket, time
port = 7777
if os.environ["NODE_RANK"] == "0":
    socket.create_server(("", port)).accept()
else:
    while socket.socket().connect_ex((os.environ["MASTER_ADDR"], port)):
        time.sleep(0.2)
"""
    line = "python greet.py && torchrun --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:29400"
    spec = {"workers": 2, "files": FILES | {"greet.py": greet}}
    job = namespace.submit(manifest(command=["sh", "-c", f"{line} all_reduce.py"], **spec))
    job.wait_status(state="Succeeded", failures=0)
    assert lines(job) == [f"rank {rank} of 2: sum 3, threads 1" for rank in range(2)]


def test_a_sleeper_is_stopped_and_the_culprits_logs_stay(namespace):
    script = 'test $RANK = 0 && exec sleep 9999; touch new; echo "cannot go on in $PWD"; exit 3'
    spec = {
        "workers": 2,
        "backoffLimit": 0,
        "files": {"sub/a": ""},
        "command": ["sh", "-c", script],
    }
    job = namespace.submit(manifest(**spec))
    job.wait_status(state="Failed", reason="BackoffLimitExceeded", saying="exit code 3")
    job.wait_for(lambda: len(job.pods()) == 1, "the sleeper's end", 25)
    assert namespace.logs(job.pods()[0]) == "cannot go on in /lockstep/work\n"


def test_running_out_of_memory_is_called_that(namespace):
    spec = {"resources": {"limits": {"memory": "64Mi"}}, "backoffLimit": 0}
    program = "import time; time.sleep(1); b'x' * 2**30"
    job = namespace.submit(manifest(command=["python", "-c", program], **spec))
    assert job.wait_status(state="Failed")["lastFailure"]["reason"] == "OOMKilled"
