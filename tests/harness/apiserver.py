"""A real etcd, API server and controller manager on loopback. There are no nodes."""

import json
import secrets
import subprocess

import yaml

from tests.harness.kube import Kube, KubeError
from tests.harness.tools import ROOT, tool
from tests.harness.waiting import free_port, wait_for

CONTROLLERS = "garbagecollector,resourcequota,clusterrole-aggregation"


def write_kubeconfig(path, server, token, ca=None):
    cluster = {"server": server} | ({"certificate-authority": str(ca)} if ca else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    path.with_suffix(".tmp").write_text(json.dumps(config))
    path.with_suffix(".tmp").replace(path)
    return path


class ApiServer:
    def __init__(self, folder):
        self.folder, self._processes, self.kube = folder, {}, None
        self.port, self._token = free_port(), secrets.token_hex()
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", folder / "server.crt"
        self.kubeconfig = folder / "admin.kubeconfig"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self.kube:
            self.kube.close()
        for name in list(self._processes):
            self.stop(name)

    def _spawn(self, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                [tool(name), *arguments], stdout=log, stderr=log
            )

    def stop(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def _start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self._key = self.folder / "server.key"
        request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self._key, "-out", self.certificate]
        subprocess.run(
            ["openssl", *request.split(), *names, *files], check=True, capture_output=True
        )
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        write_kubeconfig(self.kubeconfig, self.url, self._token, self.certificate)
        self._etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peers}",
        )
        self.kube = Kube(self.kubeconfig)
        self.start_api()
        self.install_crd()

    def install_crd(self):
        shared = ["--show-only=templates/crd.yaml", "--show-only=templates/user-roles.yaml"]
        self.kube.kubectl("apply", "-f-", input=self._render(*shared))
        self.kube.kubectl("wait", "--for=condition=Established", "crd/trainingjobs.lockstep.dev")

    def start_api(self):
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=ServiceAccount",
            "--service-account-issuer=test",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
        )
        log = (self.folder / "kube-apiserver.log").read_text
        wait_for(self._is_ready, "the API server", 120, lambda: log()[-3000:])

    def _is_ready(self):
        try:
            return self.kube.text("GET", "/readyz") == "ok"
        except (KubeError, OSError):
            return False

    def start_controllers(self, names=CONTROLLERS, *options):
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={names}",
            "--leader-elect=false",
            "--secure-port=0",
            f"--flex-volume-plugin-dir={self.folder}/flex",
            *options,
        )

    def _render(self, *options):
        return self.kube.run(
            "helm", "template", "lockstep", ROOT / "charts/lockstep", *options
        ).stdout

    def grant_operator(self, namespace):
        """Installs the chart's own RBAC for that namespace alone."""
        options = [f"--namespace={namespace.name}", f"--set=namespaces={{{namespace.name}}}"]
        for item in yaml.safe_load_all(self._render(*options, "--show-only=templates/rbac.yaml")):
            group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
            namespace.create(f"{item['kind'].lower()}s", item, group)

    def operator_token(self, namespace, **spec):
        path = namespace.path("serviceaccounts", "lockstep-operator/token")
        return self.kube.call("POST", path, {"spec": spec})["status"]["token"]
