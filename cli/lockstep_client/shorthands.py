"""Turns `--env`, `--secret`, `--mount` and `--storage` into fields of a spec."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep_api import CONTAINER
from lockstep_api.stores import A_URL, scheme_of
from lockstep_client.errors import UsageError
from lockstep_operator.kube.merge import merge

OWN_SECRET = "lockstep-env"
"""Stands for the Secret that is made of this process's variables, and starts its name."""

_OBJECT = r"[a-z0-9](?:[-a-z0-9.]*[a-z0-9])?"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_ONE_KEY = re.compile(rf"({_VARIABLE})=({_OBJECT})[:/]([-\w.]+)")
_MOUNT = re.compile(rf"({_OBJECT})(?:/([^:]+?))?/?:(/[^:]+)(?::(ro|rw))?")
_CLAIM = re.compile(rf"(?:pvc://)?({_OBJECT})(?:/(.*?))?/?")


def literal(text: str) -> str:
    """The kubelet would read $(NAME) as a variable."""
    return text.replace("$", "$$")


def own_variable(option: str, name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"{option} {name}: no such variable is set here: export it first")
    return os.environ[name]


def storage(text: str) -> dict[str, str]:
    if scheme_of(text):
        return {"url": text}
    if not (found := _CLAIM.fullmatch(text)):
        raise UsageError(f"--storage {text}: name a claim, as in runs or runs/FOLDER, or {A_URL}")
    return {"claimName": found[1]} | ({"path": found[2]} if found[2] else {})


def _mount(text: str) -> dict[str, Any]:
    if not (found := _MOUNT.fullmatch(text)):
        raise UsageError(f"--mount {text}: write CLAIM:/path, CLAIM/FOLDER:/path or CLAIM:/path:ro")
    claim, folder, path, mode = found.groups()
    mount = {"claimName": claim, "mountPath": path, "subPath": folder, "readOnly": mode == "ro"}
    return {key: value for key, value in mount.items() if value}


def whole_secrets(secrets: Sequence[str]) -> list[str]:
    return [text for text in secrets if re.fullmatch(_OBJECT, text)]


def _secret_variable(text: str) -> dict[str, Any]:
    if found := _ONE_KEY.fullmatch(text):
        name, secret, key = found.groups()
    elif text in os.environ:
        name, secret, key = text, OWN_SECRET, text
    else:  # it may hold the secret itself, so it is not repeated
        raise UsageError(
            "--secret takes the name of a variable that is exported here, as in HF_TOKEN, or of a"
            " Secret, or VARIABLE=SECRET:KEY. It never takes a value"
        )
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def add_to(
    document: dict[str, Any],
    source: str,
    env: Mapping[str, str],
    secrets: Sequence[str],
    mounts: Sequence[str],
) -> None:
    """A variable or a mount takes the place of one with the same name or path."""
    whole = whole_secrets(secrets)
    variables = [{"name": name, "value": literal(value)} for name, value in env.items()]
    variables += [_secret_variable(text) for text in secrets if text not in whole]
    try:
        _extend(document, "env", "name", variables)
        _extend(document, "mounts", "mountPath", list(map(_mount, mounts)))
        if whole:
            add_secrets(document["spec"], whole)
    except (LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{source}: spec, its env, mounts or template has the wrong form"
        ) from None


def _extend(document: dict[str, Any], field: str, key: str, items: list[dict[str, Any]]) -> None:
    if items:
        given = document["spec"].get(field) or []
        document["spec"][field] = list({one[key]: one for one in (*given, *items)}.values())


def add_secrets(spec: dict[str, Any], names: Sequence[str]) -> None:
    """All keys of those Secrets become the trainer's variables."""
    template = spec.get("template") or {}
    containers = template.get("spec", {}).get("containers", ())
    known = [
        ref for one in containers if one["name"] == CONTAINER for ref in one.get("envFrom", ())
    ]
    sources = [ref for name in names if (ref := {"secretRef": {"name": name}}) not in known]
    if sources:
        trainer = {"name": CONTAINER, "envFrom": sources}
        spec["template"] = merge(template, {"spec": {"containers": [trainer]}})
