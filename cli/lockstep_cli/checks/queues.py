"""The gang scheduler, and its queue."""

from lockstep_api.spec import Spec
from lockstep_api.text import listed
from lockstep_cli.checks.findings import Finding, Findings, get, items, name_of
from lockstep_client.cluster import Cluster, Object
from lockstep_operator.kube.gangs import PROVIDERS, common, kueue, serves

_USUAL_QUEUE = {"volcano": "default"}


def check(cluster: Cluster, spec: Spec | None) -> Findings:
    if spec and not spec.scheduling:
        return
    wanted = spec.scheduling if spec else None
    for provider in [wanted.provider] if wanted else PROVIDERS:
        if api_version := _served_version(cluster, provider):
            queue = (wanted.queue or _USUAL_QUEUE.get(provider)) if wanted else None
            yield from _queues(cluster, provider, api_version, queue)
        elif wanted:
            yield Finding(
                "problem", f"{provider} is not installed", "install it, or remove spec.scheduling"
            )


def _served_version(cluster: Cluster, name: str) -> str | None:
    provider = PROVIDERS[name]
    candidates = (f"{provider.API_GROUP}/{version}" for version in provider.VERSIONS)
    return next((one for one in candidates if serves(provider, get(cluster, f"/apis/{one}"))), None)


def _queues(cluster: Cluster, provider: str, api_version: str, wanted: str | None) -> Findings:
    path = {
        "kueue": f"/apis/{api_version}/namespaces/{cluster.namespace}/localqueues",
        "volcano": f"/apis/{api_version}/queues",
        "kai": "/apis/scheduling.run.ai/v2/queues",
    }.get(provider)
    if path is None:
        yield Finding("ok", f"{provider} is installed")
        return
    queues = {name_of(one): one for one in items(cluster, path)}
    if wanted and wanted not in queues:
        cure = f"name one of {listed(sorted(queues))}, or create it" if queues else "create it"
        yield Finding("problem", f"{provider} has no queue {wanted} here", cure)
        return
    if not queues:
        yield Finding(
            "warning", f"{provider} is installed, with no queue here", "create one to use it"
        )
    for name in [wanted] if wanted else queues:
        if trouble := _trouble(queues[name].get("status", {})):
            text = f"{provider}'s queue {name} admits nothing: {trouble}"
            yield Finding(
                "problem" if wanted else "warning", text, "ask its administrator to open it"
            )
        else:
            yield Finding("ok", f"{provider} has queue {name}")
    if provider == "kueue" and queues and not _holds_pods_back(cluster, wanted or min(queues)):
        cure = "add pod to its integrations, and this namespace to managedJobsNamespaceSelector"
        yield Finding("problem", "Kueue would let the workers start without admitting them", cure)


def _trouble(status: Object) -> str | None:
    if (state := status.get("state", "Open")) != "Open":  # Volcano's
        return f"it is {state}"
    return common.condition_message(status, "Active", "False")


def _holds_pods_back(cluster: Cluster, queue: str) -> bool:
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    pod = {
        "metadata": {"generateName": "lockstep-doctor-", "labels": {kueue.QUEUE_LABEL: queue}},
        "spec": {
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "probe", "image": "none", "securityContext": locked}],
        },
    }
    admitted = cluster.call("POST", cluster.path("pods"), pod, dryRun="All")
    return kueue.FINALIZER in admitted["metadata"].get("finalizers", ())
