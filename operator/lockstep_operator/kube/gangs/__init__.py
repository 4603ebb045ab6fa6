"""Gang schedulers. A new one is a module with these three names, and a line below."""

from typing import Protocol

from lockstep_api.job import Job
from lockstep_operator.kube.client import Object
from lockstep_operator.kube.companions import Companion
from lockstep_operator.kube.gangs import coscheduling, kai, kueue, volcano


class Provider(Protocol):
    API_GROUP: str
    """Served only if the provider is installed."""

    def pod_fields(self, job: Job, queue: str | None) -> Object: ...
    def pod_group(self, job: Job, queue: str | None, pod: Object) -> Companion | None: ...


PROVIDERS: dict[str, Provider] = {
    "kueue": kueue,
    "volcano": volcano,
    "coscheduling": coscheduling,
    "kai": kai,
}
