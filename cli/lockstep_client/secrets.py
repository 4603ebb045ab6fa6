"""Keeps the variables of `--secret` in a Secret that goes with its job."""

import contextlib
from collections.abc import Iterator, Sequence

from lockstep_api import API_VERSION, KIND
from lockstep_client.cluster import Cluster, Object
from lockstep_client.errors import ApiError, UsageError
from lockstep_client.shorthands import OWN_SECRET, own_variable


def _references(spec: Object) -> list[Object]:
    sources = (one.get("valueFrom") or {} for one in spec.get("env") or ())
    return [one["secretKeyRef"] for one in sources if isinstance(one.get("secretKeyRef"), dict)]


def require(cluster: Cluster, names: Sequence[str]) -> None:
    """Before they go into a spec, since a key that was given by mistake can look like a name."""
    for name in names:
        try:
            cluster.call("GET", cluster.path("secrets", name))
        except ApiError as error:
            if error.status == 404:
                raise UsageError(
                    f"--secret names no Secret in namespace {cluster.namespace}. For a variable"
                    " give its name, as in HF_TOKEN, and not its value"
                ) from None


@contextlib.contextmanager
def created_for(cluster: Cluster, spec: Object) -> Iterator[list[str]]:
    """Makes the one that `spec` needs, names it there, and yields that. An error deletes it."""
    if not (wanted := [one for one in _references(spec) if one.get("name") == OWN_SECRET]):
        yield []
        return
    data = {one["key"]: own_variable("--secret", one["key"]) for one in wanted}
    body = {"metadata": {"generateName": f"{OWN_SECRET}-"}, "stringData": data, "immutable": True}
    name = cluster.call("POST", cluster.path("secrets"), body)["metadata"]["name"]
    for reference in wanted:
        reference["name"] = name
    try:
        yield [name]
    except BaseException:
        with contextlib.suppress(ApiError):
            cluster.call("DELETE", cluster.path("secrets", name))
        raise


def owned_by(cluster: Cluster, job: Object, spec: Object) -> list[str]:
    """Those that `spec` needs, and that would go with `job`."""
    found = []
    for name in {str(one.get("name")) for one in _references(spec)}:
        with contextlib.suppress(ApiError):
            metadata = cluster.call("GET", cluster.path("secrets", name))["metadata"]
            owners = [one["uid"] for one in metadata.get("ownerReferences", ())]
            found += [name] * (job["metadata"]["uid"] in owners)
    return found


def set_owner(cluster: Cluster, names: Sequence[str], job: Object | None) -> None:
    """With no job, they outlast their last."""
    identity = {key: job["metadata"][key] for key in ("name", "uid")} if job else {}
    owners = [{"apiVersion": API_VERSION, "kind": KIND, **identity}] if job else None
    for name in names:
        change = {"metadata": {"ownerReferences": owners}}
        cluster.call("PATCH", cluster.path("secrets", name), change)
