"""Merges a user's pod template over ours."""

from typing import Any

_KEYS = {
    "volumeMounts": "mountPath",
    "tolerations": "key",
    "topologySpreadConstraints": "topologyKey",
}
# Other items are replaced whole: a variable or a volume with two sources would be invalid.
_MERGED_INSIDE = ("containers", "initContainers")


def merge(ours: Any, theirs: Any, field: str = "") -> Any:
    """Changes neither argument."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {key: merge(ours.get(key), value, key) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list) and theirs:
        return _merge_lists(ours, theirs, field)
    return theirs


def _merge_lists(ours: list[Any], theirs: list[Any], field: str) -> list[Any]:
    if not all(isinstance(item, dict) for item in [*ours, *theirs]):
        return theirs
    key, merged, rest = _KEYS.get(field, "name"), [], list(theirs)
    for item in ours:
        match = next((one for one in rest if key in item and one.get(key) == item[key]), None)
        if match is None:
            merged.append(item)
        else:
            rest.remove(match)
            merged.append(merge(item, match) if field in _MERGED_INSIDE else match)
    return merged + rest
