"""Serves /metrics for Prometheus, /report for the operator, /ready for the kubelet."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from lockstep.agent.metrics import WorkerMetrics
from lockstep_api.report import READY_PATH, REPORT_PATH

if TYPE_CHECKING:
    from lockstep.agent.agent import Agent


class _Server(ThreadingHTTPServer):
    def handle_error(self, request: object, client_address: object) -> None:
        """A caller that hung up is no news."""


def serve(listener: socket.socket, agent: "Agent") -> None:
    registry = CollectorRegistry()
    registry.register(WorkerMetrics(agent))

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if path == "/metrics":
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path == REPORT_PATH:
                if query == "active":
                    agent.polled_at = time.monotonic()
                self._reply(200, agent.report().to_json().encode(), "application/json")
            elif path == READY_PATH:
                self._reply(200 if all(slot.warm for slot in agent.slots) else 503)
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

    server = _Server(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
