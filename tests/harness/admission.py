"""Admission webhooks on the loopback interface of the API server's host."""

import base64
import contextlib
import http.server
import json
import ssl
import subprocess
import sys
from pathlib import Path

from tests.harness.kube import KubeError
from tests.harness.tools import ROOT
from tests.harness.waiting import free_port, wait_for

API = "/apis/admissionregistration.k8s.io/v1"
REFUSAL = "the policy service is being upgraded"


def certificate(folder):
    """Writes tls.crt and tls.key."""
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=webhook"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)


@contextlib.contextmanager
def registered(kube, kind, name, folder, url, rule, **fields):
    """`kind` is mutating or validating."""
    authority = base64.b64encode((folder / "tls.crt").read_bytes()).decode()
    webhook = {
        "name": f"{name}.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": authority},
        "rules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"]} | rule],
        **fields,
    }
    path = f"{API}/{kind}webhookconfigurations"
    kube.call("POST", path, {"metadata": {"name": name}, "webhooks": [webhook]})
    try:
        yield
    finally:
        kube.call("DELETE", f"{path}/{name}")


def try_pod(namespace, labels=None, **spec):
    """What admission makes of it: the pod, or the text of its refusal."""
    pod = {
        "metadata": {"name": "try", "labels": labels},
        "spec": {"containers": [{"name": "a", "image": "a"}], **spec},
    }
    try:
        return namespace.kube.call("POST", f"{namespace.path('pods')}?dryRun=All", pod)
    except KubeError as error:
        return str(error)


@contextlib.contextmanager
def refusing_pods(namespace, job, folder):
    """With code 400, which is what a webhook's plain "no" becomes."""
    kube, port, labels = namespace.kube, free_port(), {"lockstep.dev/job": job}
    certificate(folder)
    server = subprocess.Popen(
        [*kube.prefix, sys.executable, "-m", __name__, folder, str(port)], cwd=ROOT
    )
    where = f"https://127.0.0.1:{port}", {"resources": ["pods"]}
    try:
        with registered(
            kube, "validating", job, folder, *where, objectSelector={"matchLabels": labels}
        ):
            wait_for(lambda: REFUSAL in str(try_pod(namespace, labels)), "the webhook")
            yield
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def policy(namespace, expression, message, **violating):
    """A ValidatingAdmissionPolicy for the namespace's pods. It refuses with code 422."""
    kube, metadata = namespace.kube, {"name": namespace.name}
    pods = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods"],
    }
    rule = {
        "matchConstraints": {"resourceRules": [pods]},
        "validations": [{"expression": expression, "message": message}],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}}
    binding = {
        "policyName": namespace.name,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": here},
    }
    kube.call("POST", f"{API}/validatingadmissionpolicies", {"metadata": metadata, "spec": rule})
    kube.call(
        "POST", f"{API}/validatingadmissionpolicybindings", {"metadata": metadata, "spec": binding}
    )
    wait_for(lambda: message in str(try_pod(namespace, **violating)), "the policy")
    yield
    kube.call("DELETE", f"{API}/validatingadmissionpolicybindings/{namespace.name}")


class _Refuser(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {
            "uid": review.pop("request")["uid"],
            "allowed": False,
            "status": {"message": REFUSAL},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": answer}).encode())

    def log_message(self, *_):
        pass


def _serve(folder, port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", port), _Refuser)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
