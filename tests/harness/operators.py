"""The operator as a real process, with only the rights that the chart gives it."""

import subprocess
import sys

from tests.harness import web
from tests.harness.apiserver import write_kubeconfig
from tests.harness.waiting import free_port, wait_for

IMAGE = "example.test/trainer:1"


class OperatorProcess:
    def __init__(
        self, server, namespace, folder, *, identity="first", proxy=None, also_watching=""
    ):
        self._also_watching = also_watching
        self._namespace, self._identity, self.port = namespace, identity, free_port()
        self._address = (proxy.url, None) if proxy else (server.url, server.certificate)
        self._kubeconfig, self._log = folder / f"{identity}.kubeconfig", folder / f"{identity}.log"
        self.use_token(server.operator_token(namespace))
        self.process = None

    def use_token(self, token):
        self.token = token
        write_kubeconfig(self._kubeconfig, self._address[0], token, self._address[1])

    def start(self, image=IMAGE):
        command = [
            *(sys.executable, "-m", "lockstep_operator.kube"),
            f"--kubeconfig={self._kubeconfig}",
            f"--trainer-image={image}",
            f"--agent-image={image}-agent",
            f"--namespaces={self._also_watching},{self._namespace.name}",
            f"--lease-namespace={self._namespace.name}",
            "--lease-name=lockstep-operator",
            f"--identity={self._identity}",
            "--host=127.0.0.1",
            f"--port={self.port}",
        ]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def probe(self, path):
        return web.get(self.port, path)[0]

    def metrics(self):
        return web.Metrics(web.get(self.port, "/metrics")[1])

    def leads(self):
        return self.metrics().value("lockstep_operator_leader") == 1

    def wait_until_leading(self):
        wait_for(
            lambda: self.leads() and self.probe("/readyz") == 200, "a leader", 90, lambda: self.log
        )
        return self
