"""Calls the API server with the user's kubeconfig, and turns what goes wrong into one line."""

import contextlib
import json
import logging
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes import client, config
from kubernetes.stream import ws_client

from lockstep_api import API_VERSION, JOB_UID_LABEL, PLURAL
from lockstep_api.status import Status
from lockstep_client.errors import ApiError, LockstepError, UsageError

Object = dict[str, Any]

_TIMEOUT = urllib3.Timeout(connect=5, read=30)
_PIECE_BYTES = 256 * 1024
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]*")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PREFIXES = re.compile(r"^(tj|trainingjobs?(\.lockstep\.dev)?)/")


def status_of(job: Object) -> Status:
    return Status.model_validate(job.get("status", {}))


def _load(kubeconfig: str | None, context: str | None) -> tuple[Any, str]:
    """The client's settings and the default namespace."""
    settings = client.Configuration()
    source = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    exists = any(os.path.exists(os.path.expanduser(one)) for one in source.split(os.pathsep))
    if not exists and source == "~/.kube/config" and _OWN_NAMESPACE.exists():
        config.load_incluster_config(settings)
        return settings, _OWN_NAMESPACE.read_text().strip()
    if not exists:
        raise LockstepError(
            f"no cluster: {source} does not exist; set KUBECONFIG or --kubeconfig,"
            " or train on this machine with `lockstep run`"
        )
    try:
        config.load_kube_config(source, context, settings)
        loader = config.kube_config._get_kube_config_loader(source, active_context=context)
        return settings, loader.current_context["context"].get("namespace") or "default"
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise LockstepError(
            f"no cluster: cannot use {source} ({cause}); choose one with --context"
        ) from None


class Cluster:
    """One namespace of it."""

    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | None = None,
    ) -> None:
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        urllib3.disable_warnings()
        self._settings, usual = _load(kubeconfig, context)
        self._pool = client.ApiClient(self._settings).rest_client.pool_manager
        self.namespace = _checked(namespace or usual, "namespace")

    def path(self, plural: str, name: str = "") -> str:
        root = f"/apis/{API_VERSION}" if plural == PLURAL else "/api/v1"
        return f"{root}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def _headers(self) -> dict[str, str]:
        return {one["key"]: one["value"] for one in self._settings.auth_settings().values()}

    def open(
        self, method: str, path: str, body: Object | None = None, **query: object
    ) -> urllib3.BaseHTTPResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response: urllib3.BaseHTTPResponse = self._pool.request(
                method,
                f"{self._settings.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body),
                headers=self._headers() | {"Content-Type": kind},
                timeout=urllib3.Timeout(connect=5, read=None) if "follow" in query else _TIMEOUT,
                retries=False,
                preload_content="follow" not in query,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error) from None
        if response.status >= 300:
            raise self._refusal(response.status, response.data, path)
        return response

    def _unreachable(self, error: BaseException) -> ApiError:
        cause = error.__cause__ or error
        return ApiError(
            0,
            f"no cluster answers at {self._settings.host}"
            f" ({getattr(cause, 'strerror', None) or cause}); check the network, or --context",
        )

    def _refusal(self, status: int, body: bytes, path: str) -> ApiError:
        try:
            answer = json.loads(body)
            message, name = str(answer["message"]), (answer.get("details") or {}).get("name")
        except (ValueError, LookupError, TypeError):
            message, name = body.decode(errors="replace")[:200], None
        message = " ".join(message.split())
        if status == 401:
            message = f"{self._settings.host} does not accept your credentials: log in again"
        elif status == 403 and " cannot " in message:
            message = f"no permission: {message}; ask for the edit role there, or use another -n"
        elif status == 404 and PLURAL in path and not name:
            message = "the cluster has no TrainingJob CRD: helm install Lockstep's chart first"
        elif status == 404 and path.endswith(f"/{PLURAL}/{name}"):
            message = (
                f"there is no job {name} in namespace {self.namespace}:"
                " list the jobs with `lockstep status`, or use another -n"
            )
        return ApiError(status, message)

    def call(self, method: str, path: str, body: Object | None = None, **query: object) -> Object:
        try:
            answer: Object = json.loads(self.open(method, path, body, **query).data)
        except ValueError:
            raise ApiError(0, f"{self._settings.host} is no API server: check --context") from None
        return answer

    def job(self, name: str) -> Object:
        name = _checked(_PREFIXES.sub("", name), "job")
        try:
            return self.call("GET", self.path(PLURAL, name))
        except ApiError as error:
            # `submit train.py` names its job train-x7k2p.
            names = [job["metadata"]["name"] for job in self.jobs()] if error.status == 404 else []
            if similar := [one for one in names if one.startswith(f"{name}-")][:5]:
                missing = f"there is no job {name} in namespace {self.namespace}"
                raise ApiError(404, f"{missing}: did you mean {' or '.join(similar)}?") from None
            raise

    def jobs(self) -> list[Object]:
        return list(self.call("GET", self.path(PLURAL))["items"])

    def pods(self, job: Object) -> list[Object]:
        selector = f"{JOB_UID_LABEL}={job['metadata']['uid']}"
        return list(self.call("GET", self.path("pods"), labelSelector=selector)["items"])

    @contextlib.contextmanager
    def connect(
        self, pod: str, container: str, command: list[str], *streams: str
    ) -> Iterator[websocket.WebSocket]:
        """To a command in a pod. Each frame starts with its channel: 0 is standard input, 1 output,
        2 errors, 3 the final status, 4 the terminal's size, and 255 closes another."""
        query = {"container": container, "command": command} | dict.fromkeys(streams, "true")
        path = f"{self.path('pods', pod)}/exec"
        url = f"ws{self._settings.host.removeprefix('http')}{path}?{urlencode(query, doseq=True)}"
        headers = self._headers() | {
            "sec-websocket-protocol": "v5.channel.k8s.io,v4.channel.k8s.io"
        }
        try:
            connection = ws_client.create_websocket(self._settings, url, headers)
            with contextlib.closing(connection):
                yield connection
        except websocket.WebSocketBadStatusException as error:
            raise self._refusal(error.status_code, error.resp_body or b"", path) from None
        except BrokenPipeError:  # of this process's own output
            raise
        except (websocket.WebSocketException, OSError) as error:
            raise self._unreachable(error) from None

    def execute(
        self, pod: str, container: str, command: list[str], stdin: BinaryIO | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Pieces of output, each with its channel."""
        streams = ["stdout", "stderr"] + ["stdin"] * bool(stdin)
        with self.connect(pod, container, command, *streams) as connection:
            connection.settimeout(120)
            # A command that has failed stops reading. What it said is still to be received.
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                while stdin and (piece := stdin.read(_PIECE_BYTES)):
                    connection.send_binary(b"\0" + piece)
            yield from frames(connection)


def frames(connection: websocket.WebSocket) -> Iterator[tuple[int, bytes]]:
    while isinstance(frame := connection.recv(), bytes) and frame:
        yield frame[0], frame[1:]


def _checked(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot be a {kind}'s name: use lower-case letters, digits and -"
        )
    return name
