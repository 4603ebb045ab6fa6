"""Rewrites what refers to the old operator's pods: their host names, labels and variables."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from lockstep_api import JOB_LABEL, WORKER_LABEL
from lockstep_client.conversion.common import Conversion

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
_JOB_LABELS = (
    "training.kubeflow.org/job-name",
    "batch.kubernetes.io/job-name",
    "jobset.sigs.k8s.io/jobset-name",
)
_FOREIGN_LABEL = re.compile(
    r"(training\.kubeflow\.org|batch\.kubernetes\.io|jobset\.sigs\.k8s\.io)/[-\w]+"
)
_DOMAIN = r"(\.([-a-z0-9]+|\$[({]?\w+[)}]?))*"
_ENDPOINT = re.compile(
    r"(?i)(?<![$({\w])(?:pet_)?(?:master.addr|rdzv.endpoint|main.process.ip)[=\s]+[\"']?(?![$\"']|localhost|127\.)([^\s\"':]+)"
)
_OWN_NAME = re.compile(r"\$[({]?HOSTNAME\b|[(`]hostname\b")
_RENDEZVOUS = re.compile(
    r"\$[({]?(MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE|PET_\w+|JOB_COMPLETION_INDEX)\b"
)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Changes keys and texts in place, since the conversion holds parts of the template."""
    if isinstance(value, dict):
        items = [(change(key), _mapped(item, change)) for key, item in value.items()]
        value.clear()
        value.update(items)
    elif isinstance(value, list):
        value[:] = [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def rewrite_hosts(job: Conversion, first: str, any_pod: str) -> None:
    """The patterns match the host name of worker 0, and of any worker."""
    for name in ("MASTER_ADDR", "PET_MASTER_ADDR"):
        if name in job.variables:
            job.spec["env"] = [one for one in job.spec["env"] if one["name"] != name]
            job.note(f"{name} is left to Lockstep, which sets it to the address of worker 0")
    if not job.spec.get("env"):
        job.spec.pop("env", None)
    # Not as part of a longer name, nor of a path.
    host = re.compile(rf"((?<![-\w./])|(?<=://)){first}(?![-\w]){_DOMAIN}")
    found: set[str] = set()

    def change(text: str) -> str:
        found.update(match[0] for match in host.finditer(text))
        return host.sub("$(MASTER_ADDR)", text)

    if job.name:
        _mapped([job.spec["command"], job.spec.get("env"), job.main.get("args")], change)
    for name in sorted(found):
        job.note(f"the host name {name} is now $(MASTER_ADDR)")
    settings = " ".join(f"{name}={value}" for name, value in job.variables.items())
    text = f"{job.command} {settings}"
    others = (
        re.finditer(rf"(?<![-\w]){any_pod}(?![-\w])", f"{text} {job.template}") if job.name else ()
    )
    for name in sorted({*(match[0] for match in others), *_ENDPOINT.findall(text)}):
        job.note(f"check the host name {name}: the pods have none, and worker 0 is $(MASTER_ADDR)")
    if _OWN_NAME.search(text):
        job.note("pods are named differently now: take a pod's index from NODE_RANK")
    for field in ("subdomain", "hostname", "setHostnameAsFQDN"):
        job.template["spec"].pop(field, None)


def rewrite_labels(job: Conversion, index_labels: set[str]) -> None:
    """`index_labels` are those of the old operator that have the same value as a worker's index."""
    renamed = dict.fromkeys(_JOB_LABELS, JOB_LABEL) | dict.fromkeys(index_labels, WORKER_LABEL)
    for kind in ("labels", "annotations"):  # as in the output of `kubectl get`
        own = (job.template.get("metadata") or {}).get(kind) or {}
        for key in [
            k for k in own if _FOREIGN_LABEL.match(k) or k in ("job-name", "controller-uid")
        ]:
            del own[key]
    unknown: set[str] = set()

    def change(text: str) -> str:
        key = re.sub(r"^metadata\.(labels|annotations)\['(.*)'\]$", r"\2", text)
        if new := (renamed | {"job-name": JOB_LABEL}).get(key):
            return new if key == text else f"metadata.labels['{new}']"
        unknown.update(match[0] for match in _FOREIGN_LABEL.finditer(text))
        return text

    pod = job.template["spec"]
    placement = [pod.get(key) for key in ("affinity", "topologySpreadConstraints")]
    _mapped([placement, list(_field_refs([job.spec.get("env"), pod]))], change)
    for label in sorted(unknown):
        job.drop(f"the label {label}, which the job refers to: use {WORKER_LABEL} or {JOB_LABEL}")


def _field_refs(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and "fieldRef" in value:
        yield value["fieldRef"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _field_refs(item)


def keep_completion_index(job: Conversion, value: int | None = None) -> None:
    """The Job controller sets it, and a script may read it without the manifest saying so."""
    # Not from NODE_RANK, which the job may define by this one.
    index = {"fieldRef": {"fieldPath": f"metadata.labels['{WORKER_LABEL}']"}}
    job.set_variable(_INDEX_VARIABLE, index if value is None else value)


def check_other_containers(job: Conversion) -> None:
    pod = job.template["spec"]
    for container in [*pod["containers"], *(pod.get("initContainers") or ())]:
        own = {one["name"] for one in container.get("env") or ()}
        if container is not job.main and (used := set(_RENDEZVOUS.findall(str(container))) - own):
            job.drop(f"{', '.join(sorted(used))} in {container['name']}: only the trainer has it")
