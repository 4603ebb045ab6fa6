"""Real gang schedulers on the test cluster's control plane, from the caller's binaries.

LOCKSTEP_TEST_SCHEDULERS names a folder with a subfolder for each: its programs, and its CRDs.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.harness import admission
from tests.harness.waiting import wait_for

KUEUE = "/apis/kueue.x-k8s.io/v1beta2"
VOLCANO = "/apis/scheduling.volcano.sh/v1beta1"
COSCHEDULING = "/apis/scheduling.x-k8s.io/v1alpha1"
_PODS = {"resources": ["pods"]}


class Installation(contextlib.ExitStack):
    def __init__(self, kube, name, scratch):
        super().__init__()
        self.kube, self.scratch = kube, scratch
        self.folder = Path(os.environ.get("LOCKSTEP_TEST_SCHEDULERS", scratch), name)
        if not self.folder.is_dir():
            pytest.skip(f"needs a folder {name} in LOCKSTEP_TEST_SCHEDULERS")
        admission.certificate(scratch)
        kube.kubectl("apply", "--server-side", f"--filename={self.folder}")
        self.callback(kube.kubectl, "delete", "--wait=false", f"--filename={self.folder}")
        kube.kubectl("wait", "--for=condition=Established", f"--filename={self.folder}")

    def write(self, name, content):
        (self.scratch / name).write_text(json.dumps(content))
        return self.scratch / name

    def start(self, program, *arguments, within=()):
        kubeconfig = self.kube.kubeconfig
        command = [*self.kube.prefix, *within, self.folder / program, f"--kubeconfig={kubeconfig}"]
        # Parts of Volcano look for the default kubeconfig, whatever the flag says.
        env = os.environ | {"HOME": str(self.scratch), "KUBECONFIG": kubeconfig}
        with (self.scratch / f"{program}.log").open("w") as log:
            process = subprocess.Popen([*command, *arguments], env=env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def register(self, kind, name, url, rule, **fields):
        self.enter_context(
            admission.registered(self.kube, kind, name, self.scratch, url, rule, **fields)
        )


@contextlib.contextmanager
def kueue(namespace, scratch):
    settings = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": "127.0.0.1:8081"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": 9443, "certDir": str(scratch)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "featureGates": {"VisibilityOnDemand": False},
    }
    with Installation(namespace.kube, "kueue", scratch) as one:
        # It wants a certificate at a fixed path, so it gets an /etc of its own.
        script = "mount -t tmpfs tmpfs /etc && mkdir -p /etc/kueue/metrics"
        script += ' && ln -s "$0" /etc/kueue/metrics/certs'
        within = "unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', scratch
        one.start("kueue", f"--config={one.write('kueue.json', settings)}", within=within)
        queued = {"matchExpressions": [{"key": "kueue.x-k8s.io/queue-name", "operator": "Exists"}]}
        workloads = {"apiGroups": ["kueue.x-k8s.io"], "resources": ["workloads"]}
        for kind, verb in (("mutating", "mutate"), ("validating", "validate")):
            url = f"https://127.0.0.1:9443/{verb}-"
            rule = {"operations": ["CREATE", "UPDATE"]} if verb == "validate" else {}
            one.register(kind, "kueue-pods", f"{url}-v1-pod", _PODS | rule, objectSelector=queued)
            one.register(
                kind, "kueue-workloads", f"{url}kueue-x-k8s-io-v1beta2-workload", workloads | rule
            )
        labels = {"kueue.x-k8s.io/queue-name": "any"}
        log = (scratch / "kueue.log").read_text
        wait_for(
            lambda: "schedulingGates" in str(admission.try_pod(namespace, labels)),
            "Kueue",
            90,
            lambda: log()[-3000:],
        )
        yield


@contextlib.contextmanager
def volcano(namespace, scratch):
    first, second = ["priority", "gang", "conformance"], ["predicates", "proportion", "nodeorder"]
    tiers = [{"plugins": [{"name": name} for name in names]} for names in (first, second)]
    tiers[0]["plugins"][1]["enablePreemptable"] = False  # or no whole gang could be preempted
    settings = {"actions": "enqueue, allocate, preempt, backfill", "tiers": tiers}
    with Installation(namespace.kube, "volcano", scratch) as one:
        one.start(
            "scheduler",
            f"--scheduler-conf={one.write('volcano.json', settings)}",
            "--cache-dumper=false",
        )
        one.start("controller-manager")
        url = "https://127.0.0.1:8443"
        ours = [{"name": "ours", "expression": "object.spec.schedulerName == 'volcano'"}]
        name = "volcano-admission-service-pods-validate"
        one.register("validating", name, f"{url}/pods/validate", _PODS, matchConditions=ours)
        one.start(
            "webhook-manager",
            *(f"--{flag}-file={scratch}/tls.crt" for flag in ("tls-cert", "ca-cert")),
            f"--tls-private-key-file={scratch}/tls.key",
            *(
                "--listen-address=127.0.0.1",
                f"--webhook-url={url}",
                "--enabled-admission=/pods/validate",
            ),
        )
        log = (scratch / "webhook-manager.log").read_text
        wait_for(
            lambda: isinstance(admission.try_pod(namespace, schedulerName="volcano"), dict),
            "Volcano",
            90,
            log,
        )
        yield


@contextlib.contextmanager
def coscheduling(namespace, scratch):
    plugins = {
        "multiPoint": {"enabled": [{"name": "Coscheduling"}]},
        "queueSort": {"enabled": [{"name": "Coscheduling"}], "disabled": [{"name": "*"}]},
    }
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": namespace.kube.kubeconfig},
        "profiles": [{"schedulerName": "scheduler-plugins-scheduler", "plugins": plugins}],
    }
    with Installation(namespace.kube, "coscheduling", scratch) as one:
        one.start(
            "scheduler",
            f"--config={one.write('scheduler.json', settings)}",
            "--secure-port=0",
            "--pod-max-in-unschedulable-pods-duration=1s",
        )
        yield
