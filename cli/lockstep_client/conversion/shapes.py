"""Checks the shape of what the converters read, so that a refusal can name the field."""

from typing import Any, NoReturn

from lockstep_api.text import head


class Unfit(Exception):
    """Why the job cannot be converted."""


_MAPPINGS = [
    "metadata",
    "spec",
    "template",
    "resources",
    "resourcesPerNode",
    "pytorchReplicaSpecs",
    "Master",
    "Worker",
    "runPolicy",
    "elasticPolicy",
    "schedulingPolicy",
    "trainer",
    "runtimeRef",
    "failurePolicy",
    "podFailurePolicy",
    "onExitCodes",
    "trainingRuntimeSpec",
]
_LISTS_OF_MAPPINGS = [
    "containers",
    "initContainers",
    "env",
    "ports",
    "replicatedJobs",
    "rdzvConf",
    "podSpecOverrides",
    "targetJobs",
    "podTemplateOverrides",
    "runtimePatches",
    "rules",
    "onPodConditions",
]
_AMOUNTS = "requests", "limits"
_FREE_MAPPINGS = "labels", "annotations"
_LISTS = "command", "args", "values"
_COUNTS = "replicas", "parallelism", "completions", "numNodes", "backoffLimit", "maxRestarts"
_TEXTS = "name", "image", "restartPolicy", "schedulerName", "rdzvHost", "rdzvBackend", "action"


class Mapping(dict[str, Any]):
    """One that knows where in the manifest it stands, and so can name a field that it lacks."""

    path = ""

    def __missing__(self, key: str) -> NoReturn:
        raise Unfit(f"{_below(self.path, key)}: required")

    def pop(self, key: str, /, *default: Any) -> Any:
        return super().pop(key, *default) if default or key in self else self[key]


def checked(source: dict[str, Any]) -> dict[str, Any]:
    """A copy without empty values, which kubectl drops too."""
    return _mapping(_without_nulls(source), "")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _below(path: str, key: str) -> str:
    return f"{path}.{head(key, 253)}".removeprefix(".")


def _expect(is_right: object, value: Any, path: str, what: str) -> None:
    if not is_right:
        raise Unfit(f"{path}: should be {what}, not {value!r:.60}")


def _mapping(value: Any, path: str) -> Mapping:
    _expect(isinstance(value, dict), value, path, "a mapping")
    mapping = Mapping({key: _field(key, item, _below(path, key)) for key, item in value.items()})
    mapping.path = path
    return mapping


def _field(key: str, value: Any, path: str) -> Any:
    if key in _MAPPINGS:
        return _mapping(value, path)
    if key in _LISTS_OF_MAPPINGS:
        is_filled = isinstance(value, list) and (
            value or key not in ("containers", "replicatedJobs")
        )
        _expect(is_filled, value, path, "a list of mappings")
        return [_mapping(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if key in (*_AMOUNTS, *_FREE_MAPPINGS):
        _expect(isinstance(value, dict), value, path, "a mapping")
    if key in _AMOUNTS:
        for name in (name for name in value if name.endswith("/gpu")):
            _expect(str(value[name]).isdecimal(), value[name], _below(path, name), "a whole number")
    elif key in _LISTS:
        _expect(isinstance(value, list), value, path, "a list")
        for index, item in enumerate(value):
            kind, what = (int, "a number") if key == "values" else (str, "a string in quotes")
            _expect(isinstance(item, kind), item, f"{path}[{index}]", what)
    elif key in _COUNTS:
        _expect(str(value).isdecimal(), value, path, "a whole number")
    elif key in _TEXTS:
        _expect(isinstance(value, str), value, path, "a string")
    return value
