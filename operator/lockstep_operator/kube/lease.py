"""Leader election. Only this process's own clock is trusted, never a timestamp in the Lease."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from lockstep_operator.kube.client import ApiError, Client, Object, path_of
from lockstep_operator.kube.settings import Settings

log = logging.getLogger(__name__)

DURATION_SECONDS = 12
# The leader stops writing well before anyone may take over.
VALID_SECONDS = 8
_RENEW_SECONDS = 2
# A job whose node died with the leader's is stalled until a standby has taken over.
_STANDBY_SECONDS = 0.5
_TIMEOUT_SECONDS = 4


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._identity, self._name = client, settings.identity, settings.lease_name
        self._collection = path_of("coordination.k8s.io/v1", "leases", settings.lease_namespace)
        self._path = f"{self._collection}/{self._name}"
        self._valid_until = 0.0
        self._ours: Object | None = None
        self._theirs: tuple[str, float] = "", 0.0
        self.acquired = asyncio.Event()
        self.tried_at = time.monotonic()
        self.trouble: str | None = None
        self.annotations: dict[str, str] = {}
        """For clients, who may all read the Lease. They go with the next renewal."""

    def is_valid(self) -> bool:
        return time.monotonic() < self._valid_until

    async def run(self) -> None:
        """An outage only pauses the leader. It ends when it sees that another has taken over."""
        while True:
            self.tried_at = time.monotonic()
            try:
                await self._try()
                self.trouble = None
            except ApiError as error:
                self._ours = None
                if error.code != 409:
                    self.trouble = f"cannot use the Lease: {error}"
                    log.warning("%s", self.trouble)
            is_standby = not (self.acquired.is_set() or self.trouble)
            await asyncio.sleep(_STANDBY_SECONDS if is_standby else _RENEW_SECONDS)

    async def _try(self) -> None:
        lease = self._ours or await self._read()
        spec = lease["spec"] if lease else {}
        holder, now = spec.get("holderIdentity"), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        if lease and holder != self._identity and self.acquired.is_set():
            self._valid_until = 0
            raise LeaseLost(f"{holder or 'another replica'} has taken over the Lease")
        if lease and holder not in (None, "", self._identity) and not self._has_expired(lease):
            return
        if holder != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": now,
        }
        body = (lease or {"metadata": {"name": self._name}}) | {"spec": spec}
        body["metadata"]["annotations"] = body["metadata"].get("annotations", {}) | self.annotations
        method, path = ("PUT", self._path) if lease else ("POST", self._collection)
        asked_at = time.monotonic()
        self._ours = await self._client.call(method, path, body, timeout=_TIMEOUT_SECONDS)
        self._valid_until = asked_at + VALID_SECONDS
        self.acquired.set()

    async def _read(self) -> Object | None:
        try:
            return await self._client.call("GET", self._path, timeout=_TIMEOUT_SECONDS)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    def _has_expired(self, lease: Object) -> bool:
        version = lease["metadata"]["resourceVersion"]
        if version != self._theirs[0]:
            self._theirs = version, time.monotonic()
        # The holder may be of a version that counts on a longer one.
        seconds = max(lease["spec"].get("leaseDurationSeconds") or 0, DURATION_SECONDS)
        return time.monotonic() - self._theirs[1] >= seconds

    async def release(self) -> None:
        """So that the other replica need not wait for it to expire."""
        self._valid_until = 0
        with contextlib.suppress(ApiError):
            lease = await self._read() if self.acquired.is_set() else None
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                lease["spec"]["holderIdentity"] = None
                await self._client.call("PUT", self._path, lease, timeout=_TIMEOUT_SECONDS)
