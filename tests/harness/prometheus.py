"""A real Prometheus on the test cluster's network, which finds pods by their `metrics` port."""

import contextlib
import json
import subprocess

from tests.harness.waiting import wait_for

_URL = "http://127.0.0.1:19090"


@contextlib.contextmanager
def prometheus(kube, folder):
    """Gives a function from a PromQL query to its result."""
    only_metrics = {
        "source_labels": ["__meta_kubernetes_pod_container_port_name"],
        "regex": "metrics",
        "action": "keep",
    }
    scrape = {
        "job_name": "pods",
        "scrape_interval": "1s",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": kube.kubeconfig}],
        "relabel_configs": [only_metrics],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    command = kube.command("prometheus", f"--web.listen-address={_URL.removeprefix('http://')}")
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def query(expression):
        done = kube.run("promtool", "query", "instant", "-ojson", _URL, expression, check=False)
        return json.loads(done.stdout) if done.returncode == 0 else []

    try:
        wait_for(lambda: query("up"), "Prometheus", 60, (folder / "prometheus.log").read_text)
        yield query
    finally:
        process.kill()
        process.wait()
