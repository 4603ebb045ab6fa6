"""Serves /metrics for Prometheus, /report for the operator, /ready for the kubelet."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep_api.report import READY_PATH, REPORT_PATH, Report
from lockstep_api.status import PROGRESS_METRICS, Progress

_LABELS = ["namespace", "training_job"]


def _family(name: str, meaning: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"lockstep_{name}", meaning, labels=labels)


class Families:
    """Makes one job's metrics."""

    def __init__(self, namespace: str, name: str) -> None:
        self._job = [namespace, name]

    def single(self, name: str, meaning: str, value: float) -> Metric:
        family = _family(name, meaning, _LABELS)
        family.add_metric(self._job, value)
        return family

    def by(self, label: str, name: str, meaning: str, values: Mapping[Any, float]) -> Metric:
        family = _family(name, meaning, [*_LABELS, label])
        for key, value in values.items():
            family.add_metric([*self._job, key], value)
        return family

    def of(self, progress: Progress) -> Iterator[Metric]:
        for name, field, meaning in PROGRESS_METRICS:
            if (value := getattr(progress, field)) is not None:
                yield self.single(name, meaning, value)
        yield self.by("name", "recipe_metric", "The job's own metrics.", progress.metrics)


def listen(host: str, port: int) -> socket.socket:
    """With no host, on every address."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def answer_callers(listener: socket.socket, answer: Callable[[socket.socket], None]) -> None:
    """In the background for as long as the process lives, each on a thread of its own."""

    def accept() -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


class _Server(ThreadingHTTPServer):
    def handle_error(self, request: object, client_address: object) -> None:
        """A caller that hung up is no news."""


def serve(
    listener: socket.socket,
    metrics: Collector,
    report: Callable[[bool], Report],
    is_ready: Callable[[], bool],
) -> None:
    """`report` is told whether an operator that is keeping the job alive is asking."""
    registry = CollectorRegistry()
    registry.register(metrics)

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if path == "/metrics":
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path == REPORT_PATH:
                self._reply(200, report(query == "active").to_json().encode(), "application/json")
            elif path == READY_PATH:
                self._reply(200 if is_ready() else 503)
            else:
                self._reply(404)

        def _reply(self, code: int, body: bytes = b"", content_type: str = "text/plain") -> None:
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Polls and scrapes would drown the training log."""

    serve_http(listener, Handler)


def serve_http(listener: socket.socket, handler: type[BaseHTTPRequestHandler]) -> None:
    """In the background, for as long as the process lives."""
    server = _Server(("", 0), handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
