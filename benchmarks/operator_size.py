"""1,000 jobs of 8 pods: the operator's memory, and its writes when idle, restarted and busy."""

import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks import fleet
from tests.harness import pod_status
from tests.harness.apiserver import ApiServer
from tests.harness.waiting import wait_for

JOBS = 1000
# Longer than the operator's periodic listing.
IDLE_SECONDS = 70


def peak_megabytes(operator):
    status = Path(f"/proc/{operator.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def writes_during(server, seconds):
    before = fleet.writes(server)
    time.sleep(seconds)
    return fleet.writes(server) - before


def pretend_to_train(namespace, server):
    """Gives each job a loopback address, where every report has a new step."""
    jobs = {
        job["metadata"]["uid"]: f"127.78.{n // 250}.{n % 250 + 1}"
        for n, job in enumerate(namespace.jobs())
    }
    uids, steps = {address: uid for uid, address in jobs.items()}, itertools.count(1)

    class Agent(BaseHTTPRequestHandler):
        def do_GET(self):
            report = {"jobUid": uids[self.connection.getsockname()[0]], "phase": "Training"}
            body = json.dumps(report | {"progress": {"step": next(steps)}})
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())

    listeners = [ThreadingHTTPServer((address, 9090), Agent) for address in uids]
    for listener in listeners:
        threading.Thread(target=listener.serve_forever, args=(3600,), daemon=True).start()

    def run(pod):
        pod_status.run(server.kube, pod, ip=jobs[pod["metadata"]["ownerReferences"][0]["uid"]])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, namespace.list("pods")))


def main(folder):
    with (
        ApiServer(folder) as server,
        fleet.operator(server, namespace := server.kube.namespace(), folder) as operator,
    ):
        seconds = fleet.time_to_all_pods(namespace, fleet.submit_training_job, JOBS)
        wait_for(lambda: not writes_during(server, 3), "calm", 300)
        print(f"  {seconds:.0f} s to all pods, {fleet.writes(server) / JOBS - 1:.1f} writes a job")
        print(f"  writes in {IDLE_SECONDS} idle seconds: {writes_during(server, IDLE_SECONDS):.0f}")
        print(f"  peak memory: {peak_megabytes(operator):.0f} MB", flush=True)

        operator.kill()
        before = fleet.writes(server)
        operator.start().wait_until_leading()
        time.sleep(30)
        print(f"  writes on a restart: {fleet.writes(server) - before:.0f}")
        print(f"  peak memory: {peak_megabytes(operator):.0f} MB", flush=True)

        pretend_to_train(namespace, server)
        wait_for(
            lambda: (
                time.sleep(1) or operator.metrics().value("lockstep_jobs", state="Running") == JOBS
            ),
            "all to run",
            600,
        )
        time.sleep(45)
        print(
            f"  with every job's step moving: {writes_during(server, 60) / 60:.1f} writes a second"
        )
        print(f"  peak memory: {peak_megabytes(operator):.0f} MB")
