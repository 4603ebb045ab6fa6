"""A small client for tests. It goes through `kubectl proxy` on a Unix socket, which also reaches
into another network namespace."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.harness.local import LOCKSTEP
from tests.harness.tools import tool
from tests.harness.waiting import wait_for

JOBS = "/apis/lockstep.dev/v1/namespaces/{}/trainingjobs"


class KubeError(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


class Kube:
    def __init__(self, kubeconfig, prefix=()):
        self.prefix, self.kubeconfig = list(prefix), str(kubeconfig)
        self._scratch = tempfile.TemporaryDirectory()
        self._socket = f"{self._scratch.name}/api"
        self._env = os.environ | {
            "KUBECONFIG": self.kubeconfig,
            "KUBECACHEDIR": f"{self._scratch.name}/kubectl",
            "HELM_CACHE_HOME": f"{self._scratch.name}/helm",
        }
        proxy = self.command("kubectl", "proxy", f"--unix-socket={self._socket}")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._proxy = subprocess.Popen(proxy, env=self._env, **quiet)
        wait_for(Path(self._socket).exists, "kubectl proxy")

    def close(self):
        self._proxy.kill()
        self._proxy.wait()
        self._scratch.cleanup()

    def command(self, program, *arguments):
        return [*self.prefix, tool(program), *map(str, arguments)]

    def run(self, program, *arguments, input=None, check=True):
        command = self.command(program, *arguments)
        done = subprocess.run(command, env=self._env, input=input, capture_output=True, text=True)
        assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def text(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("localhost", timeout=90)
        connection.sock = socket.socket(socket.AF_UNIX)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            connection.sock.settimeout(90)
            connection.sock.connect(self._socket)
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {"Content-Type": kind} | (headers or {}))
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status >= 300:
            raise KubeError(response.status, text)
        return text

    def call(self, method, path, body=None, headers=None):
        return json.loads(self.text(method, path, body, headers))

    def get(self, path):
        try:
            return self.call("GET", path)
        except KubeError as error:
            if error.code != 404:
                raise
            return None

    def namespace(self, name=None, **labels):
        name = name or f"test-{uuid.uuid4().hex[:8]}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return Namespace(self, name)


class Namespace:
    def __init__(self, kube, name):
        self.kube, self.name = kube, name

    def kubectl(self, *arguments, **options):
        return self.kube.kubectl(f"--namespace={self.name}", *arguments, **options)

    def lockstep(self, *arguments, code=0, env=None, **options):
        command = [*self.kube.prefix, LOCKSTEP, "-n", self.name, *map(str, arguments)]
        env = os.environ | (env or {}) | {"KUBECONFIG": self.kube.kubeconfig}
        done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def claim(self, name, folder, *, local=False):
        """A ReadWriteMany claim on a folder of this machine. fsGroup applies to a `local` one."""
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        access = {"accessModes": ["ReadWriteMany"], "storageClassName": self.name}
        volume = {"capacity": {"storage": "1Gi"}, **access}
        volume["claimRef"] = {"namespace": self.name, "name": name}
        volume["local" if local else "hostPath"] = {"path": str(folder)}
        if local:
            anywhere = {
                "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]
            }
            volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [anywhere]}}
        body = {"metadata": {"name": f"{self.name}-{name}"}, "spec": volume}
        self.kube.call("POST", "/api/v1/persistentvolumes", body)
        claim = {"resources": {"requests": {"storage": "1Gi"}}, **access}
        self.create("persistentvolumeclaims", {"metadata": {"name": name}, "spec": claim})

    def path(self, plural, name="", group="/api/v1"):
        return f"{group}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def list(self, plural, selector="", group="/api/v1"):
        return self.kube.call("GET", f"{self.path(plural, group=group)}?labelSelector={selector}")[
            "items"
        ]

    def create(self, plural, body, group="/api/v1"):
        return self.kube.call("POST", self.path(plural, group=group), body)

    def submit(self, manifest):
        self.kube.call("POST", f"{JOBS.format(self.name)}?fieldValidation=Strict", manifest)
        return self.job(manifest["metadata"]["name"])

    def job(self, name):
        return JobHandle(self, name)

    def jobs(self):
        return self.kube.call("GET", JOBS.format(self.name))["items"]

    def delete_pod(self, pod, grace=None):
        path = self.path("pods", pod["metadata"]["name"])
        self.kube.call("DELETE", path, {"gracePeriodSeconds": grace})

    def evict(self, pod):
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["metadata"]["name"]},
        }
        self.kube.call("POST", self.path("pods", f"{pod['metadata']['name']}/eviction"), body)

    def logs(self, pod):
        return self.kube.text(
            "GET", self.path("pods", f"{pod['metadata']['name']}/log?container=trainer")
        )


def index_of(pod):
    return int(pod["metadata"]["labels"]["lockstep.dev/worker"])


def attempt_of(pod):
    return int(pod["metadata"]["labels"]["lockstep.dev/incarnation"])


def is_live(pod):
    ended = pod["status"].get("phase") in ("Succeeded", "Failed")
    return not ended and "deletionTimestamp" not in pod["metadata"]


def env_of(pod):
    return {one["name"]: one.get("value") for one in pod["spec"]["containers"][0]["env"]}


class JobHandle:
    def __init__(self, namespace, name):
        self.namespace, self.kube, self.name = namespace, namespace.kube, name
        self.path = f"{JOBS.format(namespace.name)}/{name}"

    def get(self):
        return self.kube.get(self.path)

    def status(self):
        return (self.get() or {}).get("status", {})

    def step(self):
        return self.status().get("progress", {}).get("step", 0)

    def edit(self, **spec):
        self.kube.call("PATCH", self.path, {"spec": spec})

    def delete(self):
        self.kube.call("DELETE", self.path)

    def pods(self):
        pods = self.namespace.list("pods", f"lockstep.dev/job={self.name}")
        return sorted(pods, key=lambda pod: (index_of(pod), attempt_of(pod)))

    def results_pods(self):
        uid = self.get()["metadata"]["uid"]
        return self.namespace.list("pods", f"lockstep.dev/job-uid={uid},lockstep.dev/results")

    def rendezvous_services(self):
        services = self.namespace.list("services", f"lockstep.dev/job={self.name}")
        return [one for one in services if one["spec"]["ports"][0]["name"] == "rendezvous"]

    def live_pods(self):
        return [pod for pod in self.pods() if is_live(pod)]

    def events(self):
        events = self.namespace.list("events")
        return [
            e
            for e in events
            if (e["involvedObject"]["kind"], e["involvedObject"]["name"])
            == ("TrainingJob", self.name)
        ]

    def describe(self):
        pods = [
            (p["metadata"]["name"], p["spec"].get("nodeName"), p["status"].get("phase"))
            for p in self.pods()
        ]
        events = "\n".join(f"{one['reason']}: {one['message']}" for one in self.events())
        return f"{json.dumps(self.status(), indent=1)}\n{pods}\n{events}"

    def wait_for(self, check, what, timeout=120):
        return wait_for(check, f"{what} of {self.name}", timeout, self.describe)

    def wait_status(self, timeout=120, saying="", **fields):
        def matches():
            status = self.status()
            if fields.items() <= status.items() and saying in status.get("message", ""):
                return status
            assert status.get("state") not in ("Succeeded", "Failed"), self.describe()
            return None

        return self.wait_for(matches, f"status {fields} {saying}", timeout)

    def wait_pods(self, count, *, attempt=None, timeout=120):
        def found():
            pods = self.live_pods()
            right = len(pods) == count and (
                attempt is None or {*map(attempt_of, pods)} == {attempt}
            )
            return [pods] if right else None

        return self.wait_for(found, f"{count} live pods", timeout)[0]
