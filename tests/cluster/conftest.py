"""Uses a cluster of its own, or the one that LOCKSTEP_TEST_KUBECONFIG names. Never the default."""

import contextlib
import os

import pytest

from tests.harness import cluster as own
from tests.harness.kube import Kube

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


@pytest.fixture(scope="package")
def hosted(unavailable):
    if os.environ.get("LOCKSTEP_TEST_KUBECONFIG"):
        yield None
        return
    if obstacle := own.obstacle():
        unavailable(f"{obstacle}; or set LOCKSTEP_TEST_KUBECONFIG")
    with own.Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def images(hosted):
    names = ("operator", "trainer")
    return hosted.images if hosted else {name: f"lockstep-{name}:0.2.0" for name in names}


@pytest.fixture(scope="package")
def kube(hosted, images):
    with contextlib.ExitStack() as stack:
        kube = hosted.kube if hosted else Kube(os.environ["LOCKSTEP_TEST_KUBECONFIG"])
        if not hosted:
            stack.callback(kube.close)
        kube.namespace("lockstep", **RESTRICTED)
        if not hosted:
            stack.callback(kube.kubectl, "delete", "namespace", "lockstep")
            stack.callback(kube.run, "helm", "uninstall", "lockstep", "--namespace=lockstep")
        own.install_chart(kube, images)
        yield kube


@pytest.fixture(scope="package")
def cluster(hosted):
    return hosted or pytest.skip("needs the nodes and the network of the tests' own cluster")


def _namespace(kube, **labels):
    namespace = kube.namespace(**labels)
    account = namespace.path("serviceaccounts", "default")
    namespace.job("none").wait_for(lambda: kube.get(account), "the service account")
    yield namespace
    for pod in namespace.list("pods"):
        logs = namespace.kubectl("logs", pod["metadata"]["name"], "--tail=30", check=False)
        print(pod["metadata"]["name"], logs.stdout, sep="\n")
    namespace.kubectl("delete", "tj", "--all")
    namespace.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", "--wait=false")
    kube.call("DELETE", f"/api/v1/namespaces/{namespace.name}")


@pytest.fixture
def namespace(kube):
    yield from _namespace(kube)


@pytest.fixture(scope="module")
def module_namespace(kube):
    yield from _namespace(kube)


@pytest.fixture
def restricted_namespace(kube):
    yield from _namespace(kube, **RESTRICTED)
