"""Keeps the variables of `--secret` in a Secret that goes with its job."""

import contextlib
import os
from collections.abc import Iterator

from lockstep_api import API_VERSION, KIND
from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError
from lockstep_client.shorthands import OWN_SECRET


def _references(spec: Object) -> list[Object]:
    sources = (one.get("valueFrom") or {} for one in spec.get("env") or ())
    return [one["secretKeyRef"] for one in sources if isinstance(one.get("secretKeyRef"), dict)]


@contextlib.contextmanager
def created_for(cluster: Cluster, spec: Object) -> Iterator[None]:
    """Makes the one that `spec` needs, and names it there. An error deletes it again."""
    if not (wanted := [one for one in _references(spec) if one.get("name") == OWN_SECRET]):
        yield
        return
    data = {one["key"]: os.environ[one["key"]] for one in wanted}
    body = {"metadata": {"generateName": f"{OWN_SECRET}-"}, "stringData": data, "immutable": True}
    name = cluster.call("POST", cluster.path("secrets"), body)["metadata"]["name"]
    for reference in wanted:
        reference["name"] = name
    try:
        yield
    except BaseException:
        with contextlib.suppress(ApiError):
            cluster.call("DELETE", cluster.path("secrets", name))
        raise


def set_owner(cluster: Cluster, spec: Object, job: Object | None) -> None:
    """Of those that submissions have made for `spec`. With no job, they outlast their last."""
    identity = {key: job["metadata"][key] for key in ("name", "uid")} if job else {}
    owners = [{"apiVersion": API_VERSION, "kind": KIND, **identity}] if job else None
    for name in {str(one.get("name")) for one in _references(spec)}:
        if name.startswith(f"{OWN_SECRET}-"):
            change = {"metadata": {"ownerReferences": owners}}
            cluster.call("PATCH", cluster.path("secrets", name), change)
