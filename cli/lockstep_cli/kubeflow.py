"""Reads Kubeflow's jobs. Each field is taken out as it is carried over, and the rest is listed."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from lockstep_api import CONTAINER

Object = dict[str, Any]

_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_LAUNCHER = re.compile(r"(?<![-\w])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)")
_OWN_ARITHMETIC = re.compile(r"\$[({]?(RANK|WORLD_SIZE)\b")
# Words are joined with NUL, so that an option's value may be the next word.
_RANK_AS_NODE = re.compile(r"(--(?:node[-_]|machine_)rank[=\s\0]+[\"']?\$[({]?)RANK\b")
_SERVERS_OWN = ("kubectl.kubernetes.io/last-applied-configuration",)


class Unfit(Exception):
    pass


def _leaves(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif value not in (None, []):
        yield path


def _differences(first: Any, second: Any, path: str) -> Iterator[str]:
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from _differences(first.get(key), second.get(key), f"{path}.{key}")
    elif first != second:
        yield path


def _pruned(value: Object) -> Object:
    inner = {key: _pruned(item) if isinstance(item, dict) else item for key, item in value.items()}
    return {key: item for key, item in inner.items() if item not in (None, {})}


class Conversion:
    def __init__(self) -> None:
        self.spec: Object = {}
        self.notes: list[str] = []

    def run(self, source: Object) -> Object:
        """Fills `spec` and `notes`, and returns the metadata."""
        source = copy.deepcopy(source)
        old, spec = source["metadata"], source["spec"]
        if queue := (old.get("labels") or {}).pop(_QUEUE_LABEL, None):
            self.spec["scheduling"] = {"provider": "kueue", "queue": queue}
        for key in _SERVERS_OWN:
            (old.get("annotations") or {}).pop(key, None)
        CONVERTERS[source["kind"]](self, spec)
        self.notes += [f"not carried over: {path}" for path in _leaves(spec, "spec")]
        kept = ("name", "generateName", "namespace", "labels", "annotations")
        return _pruned({key: old.get(key) for key in kept})

    def _take(self, source: Object, *fields: str) -> None:
        self.spec |= {f: value for f in fields if (value := source.pop(f, None)) is not None}

    def pytorch_job(self, spec: Object) -> None:
        replicas, policy = spec.get("pytorchReplicaSpecs") or {}, spec.get("runPolicy") or {}
        roles = {role: replicas.pop(role) for role in ("Master", "Worker") if replicas.get(role)}
        roles = {role: one for role, one in roles.items() if one.get("replicas") != 0}
        if not roles:
            raise Unfit("spec.pytorchReplicaSpecs needs a Master or a Worker")
        # The master is rank 0, and worker i is rank i + 1.
        self.spec["workers"] = sum(int(one.get("replicas") or 1) for one in roles.values())
        *master, template = (one["template"] for one in roles.values())
        for path in _differences(master[0], template, "template") if master else ():
            self.notes.append(f"not carried over: the Master's own {path}; all get the Worker's")
        self._take(policy, "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
        self._take(policy, "suspend")
        if all(one.get("restartPolicy") == "Never" for one in roles.values()):
            self.spec["backoffLimit"] = 0
        elif any(one.get("restartPolicy") in ("ExitCode", "Always") for one in roles.values()):
            self.notes.append("not carried over: restartPolicy; see backoffLimit, fatalExitCodes")
        elastic = spec.get("elasticPolicy") or {}
        processes = spec.pop("nprocPerNode", None) or elastic.pop("nProcPerNode", None)
        pod = template["spec"]
        if pod.get("schedulerName") == "volcano":
            queue = (policy.get("schedulingPolicy") or {}).pop("queue", None)
            self.spec["scheduling"] = _pruned(
                {"provider": pod.pop("schedulerName"), "queue": queue}
            )
        pod.pop("restartPolicy", None)
        containers = pod["containers"]
        main = next((one for one in containers if one["name"] == "pytorch"), containers[0])
        self._container(main, processes)
        if ports := [p for p in main.pop("ports", []) if p.get("name") != "pytorchjob-port"]:
            main["ports"] = ports
        if containers == [{"name": CONTAINER}]:
            del pod["containers"]
        # Not pruned within: `emptyDir: {}` means something.
        if template := {key: value for key, value in template.items() if value}:
            self.spec["template"] = template

    def train_job(self, spec: Object) -> None:
        trainer, runtime = spec.pop("trainer", None) or {}, spec.pop("runtimeRef", None) or {}
        self.notes.append(f"not carried over: whatever the runtime {runtime.get('name')} adds")
        if not (trainer.get("image") or trainer.get("command")):
            raise Unfit("spec.trainer leaves its program to the runtime: copy its command here")
        self.spec["workers"] = trainer.pop("numNodes", None) or 1
        self._take(spec, "suspend", "activeDeadlineSeconds")
        main = {
            key: trainer.pop(key) for key in ("image", "command", "args", "env") if key in trainer
        }
        main["resources"] = trainer.pop("resourcesPerNode", None)
        self._container(main, trainer.pop("numProcPerNode", None))
        metadata = {key: spec.pop(key, None) for key in ("labels", "annotations")}
        pod = {"containers": [main]} if len(main) > 1 else None
        if template := _pruned({"metadata": metadata, "spec": pod}):
            self.spec["template"] = template
        spec["trainer"] = trainer

    def _container(self, main: Object, processes: object) -> None:
        """Leaves in `main` what only a template can say."""
        main["name"] = CONTAINER
        self._take(main, "image")
        if command := main.pop("command", None):
            self.spec["command"] = [*command, *(main.pop("args", None) or [])]
            self.notes.append(
                "note: a fault restarts every pod, as under Kubeflow. Add restartStrategy: InPlace"
                " to the spec to restart only the processes, and to see the script's metrics"
            )
        else:
            self.spec["command"], main["command"] = ["entrypoint"], []
            self.notes.append("note: the template clears spec.command, so the image's own runs")
        if env := main.pop("env", None):
            self.spec["env"] = env
        self._resources(main.pop("resources", None) or {})
        gpus, count = self.spec.get("gpusPerWorker", 0), str(processes)
        several = int(count) > 1 if count.isdecimal() else count in ("auto", "gpu") and gpus > 1
        if several:
            self._use_node_rank()
        command = " ".join(self.spec["command"])
        # A command that passes RANK on as the node's rank needs it set, as with one process.
        launches = _LAUNCHER.search(command) and not _OWN_ARITHMETIC.search(command)
        if count.isdecimal():
            self.spec["processesPerWorker"] = int(count)
        elif processes == "cpu" or (processes == "auto" and not gpus):
            self.notes.append(f"not carried over: {processes} processes; set processesPerWorker")
        elif gpus > 1 and not (processes or launches):
            self.spec["processesPerWorker"] = 1
            self.notes.append(
                "note: RANK counts pods; under a bare torchrun, remove processesPerWorker"
            )
        if several and not launches:
            self.notes.append(
                "note: RANK is unset with several processes, as is WORLD_SIZE; use a bare torchrun"
            )

    def _use_node_rank(self) -> None:
        """Kubeflow's RANK is the pod's index even with several processes."""
        line, found = _RANK_AS_NODE.subn(r"\1NODE_RANK", "\0".join(self.spec["command"]))
        if found:
            self.spec["command"] = line.split("\0")
            self.notes.append("note: the command now takes the pod's index from NODE_RANK")

    def _resources(self, resources: Object) -> None:
        for amounts in (resources.get("requests") or {}, resources.get("limits") or {}):
            for name in [name for name in amounts if name.endswith("/gpu")]:
                if count := int(amounts.pop(name)):
                    self.spec |= {"gpusPerWorker": count, "gpuResource": name}
        self.notes += [
            f"not carried over: resources.{key}"
            for key in resources.keys() - {"requests", "limits"}
        ]
        if kept := _pruned({key: resources.get(key) for key in ("requests", "limits")}):
            self.spec["resources"] = kept


CONVERTERS: dict[str, Callable[[Conversion, Object], None]] = {
    "PyTorchJob": Conversion.pytorch_job,
    "TrainJob": Conversion.train_job,
}
