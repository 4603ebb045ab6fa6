"""The only module that calls the API server: plain dicts in and out, and errors as exceptions."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlencode
from urllib.request import getproxies

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from lockstep_api import API_VERSION, PLURAL
from lockstep_operator.kube import metrics
from lockstep_operator.kube.names import Object as Object

TIMEOUT_SECONDS = 15
MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
_CONNECTIONS = 48
_PAGE = 500
_RELOAD_SECONDS = 60
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    def __init__(self, code: int, message: str, retry_after: float = 0) -> None:
        """Code 0: there was no answer, so the request may or may not have taken effect."""
        super().__init__(f"{code or 'no answer'}: {message}")
        self.code, self.message, self.retry_after = code, message, retry_after


def path_of(api_version: str, plural: str, namespace: str | None, name: str = "") -> str:
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{plural}/{name}".rstrip("/")


def jobs_path(namespace: str | None, name: str = "") -> str:
    return path_of(API_VERSION, PLURAL, namespace, name)


def pods_path(namespace: str | None, name: str = "") -> str:
    return path_of("v1", "pods", namespace, name)


async def load_configuration(kubeconfig: str | None) -> tuple[Configuration, str | None]:
    """Also the Authorization header, read afresh."""
    # Unless it is off, aiohttp looks for a proxy and a .netrc on a thread, for every request.
    configuration = Configuration(connection_pool_maxsize=_CONNECTIONS)
    configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
    if kubeconfig:
        await config.load_kube_config(kubeconfig, client_configuration=configuration)
    else:
        config.load_incluster_config(client_configuration=configuration)
    header = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
    return configuration, header


class Client:
    def __init__(
        self, kubeconfig: str | None, may_write: Callable[[], bool] = lambda: True
    ) -> None:
        self._kubeconfig, self._may_write = kubeconfig, may_write
        self._api: ApiClient | None = None
        self._authorization: str | None = None
        self._loaded_at: float | None = None
        self.answered_at = 0.0

    async def close(self) -> None:
        if self._api:
            await self._api.close()

    async def _connect(self) -> ApiClient:
        if (
            not (self._api and self._loaded_at)
            or time.monotonic() - self._loaded_at > _RELOAD_SECONDS
        ):
            self._loaded_at = time.monotonic()
            configuration, self._authorization = await load_configuration(self._kubeconfig)
            self._api = self._api or ApiClient(configuration)
        return self._api

    async def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Mapping[str, object] | None = None,
        *,
        accept: str = "application/json",
        patch_type: str = MERGE,
        timeout: float = TIMEOUT_SECONDS,
    ) -> Object:
        api = await self._connect()
        if method != "GET" and not self._may_write():
            raise ApiError(0, "the Lease has not been renewed in time")
        kind = patch_type if method == "PATCH" else "application/json"
        headers = {"Accept": accept, "Content-Type": kind, "User-Agent": "lockstep-operator"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        url = api.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        try:
            async with asyncio.timeout(timeout):
                response = await api.call_api(method, url, headers, body, _request_timeout=timeout)
                data = await response.read()
        except (OSError, aiohttp.ClientError) as error:
            metrics.API_CALLS.labels(method, 0).inc()
            raise ApiError(0, str(error) or type(error).__name__) from None
        metrics.API_CALLS.labels(method, response.status).inc()
        if response.status == 401:
            self._loaded_at = None
        elif response.status < 500:
            self.answered_at = time.monotonic()
        if response.status >= 300:
            raise _error(response.status, data, response.headers.get("Retry-After", ""))
        answer: Object = json.loads(data)
        return answer

    async def get(self, path: str) -> Object | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def delete(self, path: str, uid: str) -> Object | None:
        """Only the object with that UID. None if it is gone already."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            return await self.call("DELETE", path, options)
        except ApiError as error:
            if error.code in (404, 409):
                return None
            raise

    async def pages(
        self, path: str, selector: str = "", *, metadata_only: bool = False
    ) -> AsyncIterator[Object]:
        accept = _METADATA_ONLY if metadata_only else "application/json"
        query: dict[str, object] = {"limit": _PAGE, "labelSelector": selector}
        while True:
            page = await self.call("GET", path, query=query, accept=accept, timeout=60)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token


def _error(code: int, data: bytes, retry_after: str) -> ApiError:
    try:
        message = str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        message = data[:500].decode(errors="replace").strip()
    return ApiError(code, message, float(retry_after) if retry_after.isdecimal() else 0)
