"""A real Prometheus on the test cluster's network, which finds pods by their annotations."""

import contextlib
import json
import subprocess
import sys
from urllib.parse import quote

from tests.harness.tools import ROOT
from tests.harness.waiting import wait_for

_PORT = 19090
_GET = f"import sys; from tests.harness.web import get; print(get({_PORT}, sys.argv[1])[1])"


@contextlib.contextmanager
def prometheus(kube, folder):
    """Gives a function from a PromQL query to its result."""
    annotation = "__meta_kubernetes_pod_annotation_prometheus_io"
    relabelings = [
        {"source_labels": [f"{annotation}_scrape"], "regex": "true", "action": "keep"},
        {
            "source_labels": ["__meta_kubernetes_pod_ip", f"{annotation}_port"],
            "separator": ":",
            "target_label": "__address__",
        },
    ]
    scrape = {
        "job_name": "pods",
        "scrape_interval": "1s",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": kube.kubeconfig}],
        "relabel_configs": relabelings,
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    command = kube.command("prometheus", f"--web.listen-address=127.0.0.1:{_PORT}")
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def query(expression):
        path = f"/api/v1/query?query={quote(expression)}"
        answer = subprocess.check_output([*kube.prefix, sys.executable, "-c", _GET, path], cwd=ROOT)
        assert b'"status":"error"' not in answer, answer
        return json.loads(answer)["data"]["result"] if answer.startswith(b"{") else []

    try:
        wait_for(lambda: query("up"), "Prometheus", 60, (folder / "prometheus.log").read_text)
        yield query
    finally:
        process.kill()
        process.wait()
