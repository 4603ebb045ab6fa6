"""Stands in for another project's API: a CRD with no schema, and no controller."""

import contextlib

MONITORING = "monitoring.coreos.com/v1"
MONITORING_KINDS = {
    "Prometheus": "prometheuses",
    "PodMonitor": "podmonitors",
    "ServiceMonitor": "servicemonitors",
    "PrometheusRule": "prometheusrules",
}


def install(kube, api_version, kind, plural=None):
    (group, version), plural = api_version.split("/"), plural or f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    crd = {
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    if not kube.get(f"{path}/{plural}.{group}"):
        kube.call("POST", path, crd)
        kube.kubectl("wait", "--for=condition=Established", f"crd/{plural}.{group}")


@contextlib.contextmanager
def prometheus_operator(kube):
    """Removed afterwards, with their objects: any Prometheus in a cluster counts for all of it."""
    for kind, plural in MONITORING_KINDS.items():
        install(kube, MONITORING, kind, plural)
    try:
        yield
    finally:
        group = MONITORING.partition("/")[0]
        kube.kubectl("delete", "crd", *(f"{name}.{group}" for name in MONITORING_KINDS.values()))
