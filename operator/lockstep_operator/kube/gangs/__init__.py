"""Gang schedulers. A new one is a module with the names of `Provider`, and a line below."""

from typing import Protocol

from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.gangs import coscheduling, kai, kubernetes, kueue, volcano


class Provider(Protocol):
    API_GROUP: str
    VERSIONS: tuple[str, ...]
    """Those that Lockstep can use, the best first."""
    PLURAL: str
    """The resource that stands for a gang. It is served only if the provider is installed."""

    def group_name(self, job: Job) -> str: ...
    def pod_fields(self, job: Job, queue: str | None) -> Object: ...

    def group_spec(self, job: Job, queue: str | None, pod: Object) -> Object | None:
        """The PodGroup's, or None if the provider makes its own object."""

    def why_waiting(self, status: Object, events: list[Object]) -> str | None:
        """The scheduler's own words, from the group's status and Events."""


def serves(provider: Provider, discovery: Object | None) -> bool:
    """By the API server's list of the resources in one version of the provider's group."""
    return any(one["name"] == provider.PLURAL for one in (discovery or {}).get("resources", ()))


PROVIDERS: dict[str, Provider] = {
    "kueue": kueue,
    "volcano": volcano,
    "coscheduling": coscheduling,
    "kai": kai,
    "kubernetes": kubernetes,
}
