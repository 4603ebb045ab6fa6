"""GPUs and claims."""

from lockstep_api.spec import Spec
from lockstep_api.text import plural
from lockstep_cli.checks.findings import Finding, Findings, get, items, name_of
from lockstep_client.cluster import Cluster, Object
from lockstep_operator.kube.names import owner_of

_GPU_RESOURCES = "nvidia.com/gpu", "amd.com/gpu"
_NO_GPUS = (
    "ignore this if you train on CPUs, or if an autoscaler adds GPU nodes. Otherwise install the"
    " GPUs' device plugin, or set gpuResource to their resource name"
)
_SHARE = "use a ReadWriteMany claim, or keep results in a bucket with spec.storage.url"


def gpus(cluster: Cluster, spec: Spec | None) -> Findings:
    if spec and not spec.gpus_per_worker:
        return
    names = [spec.gpu_resource] if spec and spec.gpu_resource else _GPU_RESOURCES
    nodes = [one for one in items(cluster, "/api/v1/nodes") if not one["spec"].get("unschedulable")]
    counts = [
        count
        for node in nodes
        for name in names
        if (count := int(node["status"].get("allocatable", {}).get(name, 0)))
    ]
    found = f"{plural(sum(counts), 'GPU')} on {plural(len(counts), 'node')}"
    if not counts:
        yield Finding(
            "problem" if spec else "warning", f"no node has {' or '.join(names)}", _NO_GPUS
        )
    elif spec and (room := sum(n // spec.gpus_per_worker for n in counts)) < spec.pods:
        yield Finding(
            "problem" if room < (spec.min_workers or spec.workers) else "warning",
            f"{found} have room for {room} of the job's {plural(spec.pods, 'pod')}",
            "lower workers or gpusPerWorker, or add nodes",
        )
    else:
        yield Finding("ok", found)


def claims(cluster: Cluster, spec: Spec | None) -> Findings:
    path = cluster.path("persistentvolumeclaims")
    found = {name_of(one): one for one in items(cluster, path)}
    if spec is None:
        of_users = (one for one in found.values() if owner_of(one) is None)
        yield from (_claim(cluster, one, pods=None, writes=True) for one in of_users)
        return
    uses = [(mount.claim_name, not mount.read_only) for mount in spec.mounts]
    uses += [(spec.storage.claim_name, True)] if spec.storage and spec.storage.claim_name else []
    for name, writes in dict(sorted(uses)).items():
        if name in found:
            yield _claim(cluster, found[name], pods=spec.pods, writes=writes)
        else:
            yield Finding("problem", f"there is no claim {name}", "create it, or correct its name")


def _claim(cluster: Cluster, claim: Object, *, pods: int | None, writes: bool) -> Finding:
    name, modes = name_of(claim), set(claim["spec"]["accessModes"])
    text = f"claim {name} is {', '.join(sorted(modes))}"
    if writes and modes == {"ReadOnlyMany"}:
        return Finding("problem" if pods else "ok", text, "mount it with readOnly" if pods else "")
    is_shared = "ReadWriteMany" in modes or ("ReadOnlyMany" in modes and not writes)
    if not is_shared and pods != 1:
        text += ", so pods on several nodes cannot share it"
        return Finding("problem" if pods else "warning", text, _SHARE)
    if (phase := claim["status"].get("phase")) != "Bound" and not _binds_late(cluster, claim):
        cure = f"give it a storage class that can provide that: kubectl describe pvc {name}"
        return Finding("problem", f"{text}, but {phase}", cure)
    return Finding("ok", text)


def _binds_late(cluster: Cluster, claim: Object) -> bool:
    name = claim["spec"].get("storageClassName")
    found = name and get(cluster, f"/apis/storage.k8s.io/v1/storageclasses/{name}")
    return bool(found and found.get("volumeBindingMode") == "WaitForFirstConsumer")
