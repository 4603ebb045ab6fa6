"""Indexed Jobs, and JobSets of them, that start their own rendezvous."""

import re

from lockstep_client.conversion import references
from lockstep_client.conversion.common import (
    LAUNCHER,
    Conversion,
    Object,
    differences,
    leaves,
    part,
)
from lockstep_client.conversion.queues import take_scheduling
from lockstep_client.conversion.shapes import Unfit

_PROCESSES = re.compile(r"(?i)nproc.per.node[=\s]+[\"']?(\w*)")
_TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")
_JOB_INDEX_LABELS = {"jobset.sigs.k8s.io/job-index", "jobset.sigs.k8s.io/job-global-index"}
# What the API server fills in, and what Lockstep does anyway.
_IMPLIED = "selector", "manualSelector", "podReplacementPolicy"


def indexed_job(job: Conversion) -> None:
    job.spec["workers"] = _take_size(job.rest, "spec")
    job.take(
        job.rest, "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend"
    )
    job.spec.setdefault("backoffLimit", 6)  # a Job's default
    _take_failure_policy(job, job.rest)
    job.take_pod(job.rest.pop("template"))
    name = re.escape(job.name)
    references.rewrite_hosts(job, f"{name}-0", rf"{name}-\d+")
    references.rewrite_labels(job, {references.INDEX_LABEL})
    references.keep_completion_index(job)
    _finish(job)


def job_set(job: Conversion) -> None:
    everything = [one for one in job.rest.pop("replicatedJobs") if one.get("replicas") != 0]
    if not everything:
        raise Unfit("spec.replicatedJobs: every one has 0 replicas")
    groups = [one for one in everything if LAUNCHER.search(str(one))] or everything
    for one in everything:
        if one not in groups:
            job.drop(f"the replicated job {one['name']}, which runs no launcher")
    specs = [one["template"]["spec"] for one in groups]
    sizes = [
        (int(one.get("replicas") or 1), _take_size(spec, f"the replicated job {one['name']}"))
        for one, spec in zip(groups, specs, strict=True)
    ]
    job.spec["workers"] = sum(replicas * pods for replicas, pods in sizes)
    template, last = specs[-1].pop("template"), specs[-1]
    for one, spec in zip(groups[:-1], specs, strict=False):
        for path in differences(spec.pop("template"), template, "template"):
            job.drop(f"{one['name']}'s own {path}; all get that of {groups[-1]['name']}")
    job.take(job.rest, "ttlSecondsAfterFinished", "suspend")
    job.take(last, "activeDeadlineSeconds")
    restarts, retries = (
        part(job.rest, "failurePolicy").pop("maxRestarts", 0),
        last.pop("backoffLimit", 6),
    )
    job.spec["backoffLimit"] = restarts or retries
    _take_failure_policy(job, last)
    job.take_pod(template)
    job.rest.pop("network", None)  # its host names, which are rewritten
    _rewrite_job_set(job, [one["name"] for one in groups], sizes)
    for key in [key for key in part(job.metadata, "annotations") if "jobset.sigs.k8s.io/" in key]:
        job.drop(f"the annotation {key}")
        del job.metadata["annotations"][key]
    for one in groups:
        rest = {key: value for key, value in one.items() if key not in ("name", "replicas")}
        for path in leaves(rest, f"spec.replicatedJobs.{one['name']}"):
            job.drop(path)
    _finish(job)


def _rewrite_job_set(job: Conversion, names: list[str], sizes: list[tuple[int, int]]) -> None:
    groups = [re.escape(f"{job.name}-{name}") for name in names]
    references.rewrite_hosts(job, f"{groups[0]}-0-0", rf"({'|'.join(groups)})-\d+-\d+")
    (replicas, pods), *others = sizes
    if not others and replicas == 1:
        references.rewrite_labels(job, {references.INDEX_LABEL})
        references.keep_completion_index(job)
    elif not others and pods == 1:
        references.rewrite_labels(job, _JOB_INDEX_LABELS)
        references.keep_completion_index(job, 0)
    else:
        references.rewrite_labels(job, set())
        job.drop("JOB_COMPLETION_INDEX: NODE_RANK counts the pods of all Jobs together")


def _take_size(spec: Object, place: str) -> int:
    pods, mode = int(spec.pop("parallelism", None) or 1), spec.pop("completionMode", None)
    completions = int(spec.pop("completions", None) or pods)
    if completions > pods:
        raise Unfit(f"{place} runs {completions} pods, {pods} at a time: workers all run together")
    if completions > 1 and mode != "Indexed":
        raise Unfit(f"{place} has pods with no index: set completionMode to Indexed")
    for field in _IMPLIED:
        spec.pop(field, None)
    return completions


def _take_failure_policy(job: Conversion, spec: Object) -> None:
    policy, unknown = part(spec, "podFailurePolicy"), []
    for rule in policy.get("rules") or ():
        codes, conditions = rule.get("onExitCodes") or {}, rule.get("onPodConditions") or ()
        is_disruption = [one["type"] for one in conditions] == ["DisruptionTarget"]
        if (rule["action"], codes.get("operator")) == ("FailJob", "In"):
            job.spec["fatalExitCodes"] = [*job.spec.get("fatalExitCodes", ()), *codes["values"]]
        elif not (rule["action"] == "Ignore" and is_disruption):  # which never counts here
            unknown.append(rule)
    policy["rules"] = unknown


def _finish(job: Conversion) -> None:
    """Lockstep sets variables that torchrun takes as defaults. They must not change the meaning."""
    take_scheduling(job, {})
    references.check_other_containers(job)
    text = " ".join([job.command, *(f"{name}={value}" for name, value in job.variables.items())])
    if (count := _PROCESSES.search(text)) and count[1].isdecimal():
        job.spec["processesPerWorker"] = int(count[1])
    elif not count and job.spec.get("gpusPerWorker", 0) > 1:
        job.spec["processesPerWorker"] = 1
    if _TORCHRUN.search(text) and "nnodes" not in text.lower() and job.spec["workers"] > 1:
        job.set_variable("PET_NNODES", 1)
        job.note(
            "torchrun has no --nnodes, so each pod trains alone: remove PET_NNODES to join them"
        )
