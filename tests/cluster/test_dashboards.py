"""Every query of the chart's dashboards, put to a real Prometheus that watches real jobs."""

import json
import math

from tests.harness.jobs import manifest, paced
from tests.harness.prometheus import prometheus
from tests.harness.tools import ROOT

BOARDS = [json.loads(p.read_text()) for p in (ROOT / "charts/lockstep/files/dashboards").iterdir()]
SCRIPT = "import lockstep, time\nwhile True: lockstep.report(step=1, loss=0.5); time.sleep(0.5)"
FETCH = (
    "import sys, urllib.request as u; print(u.urlopen('http://%s:9090/metrics').read().decode())"
)


def queries(namespace):
    for board in BOARDS:
        found = [(a["name"], a["expr"]) for a in board.get("annotations", {}).get("list", [])]
        for panel in board["panels"]:
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
            found += [(panel["title"], target["expr"]) for target in panel["targets"]]
        values = {"$namespace": namespace, "$__rate_interval": "1m"}
        for title, expression in found:
            for name, value in (
                values | {"$job": ".+" if "Fleet" in board["title"] else "job"}
            ).items():
                expression = expression.replace(name, value)
            yield title, expression


def test_every_panel_has_data_and_the_loss_is_the_historys(
    cluster, kube, namespace, tmp_path, promtool, request
):
    faulty = {"name": "faulty", "labels": {"autopilot.ibm.com/gpuhealth": "EVICT"}}
    kube.call("POST", "/api/v1/nodes", {"metadata": faulty})
    request.addfinalizer(lambda: kube.call("DELETE", "/api/v1/nodes/faulty"))
    spec = paced(params={"seconds": 0.05, "tokens": True}, workers=2, spares=1)
    spec["train"] |= {"logEverySteps": 1, "checkpoint": {"everySteps": 20}}
    job = namespace.submit(manifest(**spec))
    namespace.submit(manifest("stuck", command=["true"], gpusPerWorker=999))
    namespace.submit(manifest("script", command=["python", "-c", SCRIPT]))
    namespace.submit(manifest("silent", command=["sleep", "infinity"]))

    def scrape(pod, host):
        return namespace.kubectl("exec", pod, "--", "python", "-c", FETCH % host).stdout

    with prometheus(kube, tmp_path) as query:

        def values(expression):
            return [float(series["value"][1]) for series in query(expression)]

        # One slow scrape takes a target's series away until the next.
        def answer(expression):
            return job.wait_for(lambda: query(expression), expression, 60)

        def expect(expression, wanted):
            what = f"{wanted} from {expression}"
            job.wait_for(lambda: sorted(values(expression)) == wanted, what, 60)

        job.wait_for(lambda: job.step() > 150, "steps")
        job.wait_status(spares=1)
        # Any of the three pods may be the spare, which has no step time.
        first, second = (
            name
            for name in (pod["metadata"]["name"] for pod in job.pods())
            if "lockstep_rank_step_seconds{" in scrape(name, "127.0.0.1")
        )
        kill = "import psutil; [p.kill() for p in psutil.process_iter() if 'rank' in p.name()]"
        namespace.kubectl("exec", second, "--", "python", "-c", kill)
        job.wait_status(state="Running", failures=1)

        by_title = {}
        for title, expression in queries(namespace.name):
            if title.startswith("GPU ") and "lockstep_gpu_" in expression:
                assert values(expression) == []  # the nodes have none
                continue
            job.wait_for(lambda e=expression: any(map(math.isfinite, values(e))), title, 60)
            by_title.setdefault(title, expression)
        expect(by_title["Steps lost"], [0])
        expect(by_title["Replica mismatches"], [0])
        expect(by_title["Warm spares"], [1])
        expect(by_title["Running"], [3])
        assert answer(by_title["Stuck jobs"])[0]["metric"]["training_job"] == "stuck"
        expect('lockstep_train_loss{training_job="script"}', [0.5])
        expect("lockstep_operator_leader", [0, 1])
        expect("up", [1] * 6)

        # One query, so that the steps and the loss are of the same instant.
        steps = f'lockstep_step{{namespace="{namespace.name}",training_job="job"}}'
        both = f"({steps} or ({by_title['Loss']})) and on () ({by_title['Loss']})"
        *scraped, loss = (float(series["value"][1]) for series in answer(both))
        operator = answer("lockstep_operator_leader == 1")[0]["metric"]["instance"].split(":")[0]

    def history_with_scraped_steps():
        """The results pod's copy trails the worker's by some seconds."""
        namespace.lockstep("download", "job", "--only=history.jsonl", "--force", cwd=tmp_path)
        lines = (tmp_path / "job/history.jsonl").read_text().splitlines()
        entries = [json.loads(line) for line in lines]
        return entries if entries and entries[-1]["step"] > max(scraped) else None

    history = job.wait_for(history_with_scraped_steps, "the history")
    assert loss == max(e["loss"] for e in history if e["step"] in scraped and "loss" in e)
    for host in ("127.0.0.1", operator):
        promtool("check", "metrics", input=scrape(first, host))
