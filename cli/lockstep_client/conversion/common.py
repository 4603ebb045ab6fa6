"""The state of one conversion, and the steps that every kind of job shares."""

import re
from collections.abc import Iterator
from typing import Any

from lockstep_api import CONTAINER
from lockstep_client.conversion.shapes import checked

Object = dict[str, Any]

LAUNCHER = re.compile(r"(?<![-\w])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)")
_SERVERS_OWN = "kubectl.kubernetes.io/last-applied-configuration"
_KEPT_METADATA = "name", "generateName", "namespace", "labels", "annotations"


def leaves(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif value not in (None, []):
        yield path


def differences(first: Any, second: Any, path: str) -> Iterator[str]:
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from differences(first.get(key), second.get(key), f"{path}.{key}")
    elif first != second:
        yield path


def pruned(value: Object) -> Object:
    inner = {key: pruned(item) if isinstance(item, dict) else item for key, item in value.items()}
    return {key: item for key, item in inner.items() if item not in (None, {})}


def part(owner: Object, *path: str) -> Object:
    """A mapping within it, made if it is absent."""
    for key in path:
        owner = owner.setdefault(key, {})
    return owner


class Conversion:
    """What is left of the source, what has been made of it, and what the user must be told."""

    def __init__(self, source: Object) -> None:
        source = checked(source)
        self.metadata: Object = source["metadata"]
        self.rest: Object = source["spec"]
        self.spec: Object = {}
        self.template: Object = {}
        self.main: Object = {}
        """The template's training container."""
        self.notes: list[str] = []
        part(self.metadata, "annotations").pop(_SERVERS_OWN, None)

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or "")

    @property
    def command(self) -> str:
        """With what the template adds to an image's own entry point."""
        return " ".join(map(str, [*self.spec["command"], *(self.main.get("args") or ())]))

    @property
    def variables(self) -> dict[str, str]:
        return {one["name"]: str(one.get("value", "")) for one in self.spec.get("env", ())}

    def note(self, text: str) -> None:
        self.notes.append(f"note: {text}")

    def drop(self, what: str) -> None:
        self.notes.append(f"not carried over: {what}")

    def take(self, source: Object, *fields: str) -> None:
        self.spec |= {f: value for f in fields if (value := source.pop(f, None)) is not None}

    def set_variable(self, name: str, value: object) -> None:
        """Ahead of the user's own, which may refer to it, and which win."""
        if value is not None and name not in self.variables:
            source = {"valueFrom": value} if isinstance(value, dict) else {"value": str(value)}
            self.spec["env"] = [{"name": name, **source}, *self.spec.get("env", ())]

    def take_pod(self, template: Object, *usual_names: str) -> None:
        """Leaves in the template what only a template can say."""
        self.template, pod = template, template["spec"]
        containers = pod["containers"]
        named = [one for one in containers if one.get("name") in (*usual_names, CONTAINER)]
        launching = [one for one in containers if LAUNCHER.search(str(one))]
        main = self.main = (named or launching or containers)[0]
        old_name, main["name"] = main.get("name"), CONTAINER
        _rename_container(template, old_name)
        self.take(main, "image")
        if command := main.pop("command", None):
            self.spec["command"] = [*command, *(main.pop("args", None) or [])]
            self.note(
                "a fault restarts every pod. Add restartStrategy: InPlace to the spec to restart"
                " only the processes, and to see the script's metrics"
            )
        else:
            self.spec["command"], main["command"] = ["entrypoint"], []
            self.note("the template clears spec.command, so the image's own runs")
        if env := main.pop("env", None):
            self.spec["env"] = env
        self._take_resources(main.pop("resources", None) or {})
        pod.pop("restartPolicy", None)
        if pod.get("serviceAccountName") or pod.get("serviceAccount"):
            pod.setdefault("automountServiceAccountToken", True)  # Lockstep's default is false

    def _take_resources(self, resources: Object) -> None:
        for amounts in (resources.get("requests") or {}, resources.get("limits") or {}):
            for name in [name for name in amounts if name.endswith("/gpu")]:
                if count := int(amounts.pop(name)):
                    self.spec |= {"gpusPerWorker": count, "gpuResource": name}
        if kept := pruned({key: resources.pop(key, None) for key in ("requests", "limits")}):
            self.spec["resources"] = kept
        if resources:
            self.main["resources"] = resources  # its ResourceClaims

    def finish(self) -> Object:
        """Returns the metadata."""
        pod = self.template["spec"]
        if pod["containers"] == [{"name": CONTAINER}]:
            del pod["containers"]
        # The pod is not pruned within: `emptyDir: {}` means something.
        self.template["metadata"] = pruned(self.template.get("metadata") or {})
        if template := {key: value for key, value in self.template.items() if value}:
            self.spec["template"] = template
        owned = {key: self.metadata.get(key) for key in ("ownerReferences", "finalizers")}
        for path in (*leaves(self.rest, "spec"), *leaves(owned, "metadata")):
            self.drop(path)
        return pruned({key: self.metadata.get(key) for key in _KEPT_METADATA})


def _rename_container(value: Any, old: str | None) -> None:
    """Where the downward API names it."""
    if isinstance(value, dict) and old and value.get("containerName") == old:
        value["containerName"] = CONTAINER
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _rename_container(item, old)
