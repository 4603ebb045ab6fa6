"""The operator's command line, which the chart fills in."""

import argparse
import json
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from lockstep_api import METRICS_PORT
from lockstep_api.status import DefaultStorage
from lockstep_operator.kube.node_signals import Signals

_DEFAULT_REQUESTS = {"cpu": "100m", "memory": "512Mi"}


@dataclass(frozen=True)
class Settings:
    trainer_image: str
    agent_image: str = "lockstep-operator:0.2.0"
    """Holds the agent that an InPlace job's pods copy, with its own interpreter."""
    gpu_resource: str = "nvidia.com/gpu"
    image_pull_secrets: tuple[str, ...] = ()
    worker_defaults: dict[str, Any] = field(default_factory=dict)
    """Part of a pod's spec, which a job's own template overrides."""
    default_requests: dict[str, str] = field(default_factory=_DEFAULT_REQUESTS.copy)
    fs_group: int | None = 65532
    """For the default image with a storage claim: the Dockerfile's user."""
    network_policy: bool = True
    metrics_from: list[dict[str, Any]] = field(default_factory=list)
    """NetworkPolicy peers that may reach the workers' metrics, beside the operator."""
    default_storage: DefaultStorage | None = None
    results_size: str = "20Gi"
    results_storage_class: str = ""
    results_defaults: dict[str, Any] = field(default_factory=dict)
    """Part of a results pod's spec."""
    faulty_nodes: Signals = field(default_factory=Signals)
    namespaces: tuple[str, ...] = ()
    """Empty for the whole cluster."""
    lease_namespace: str = "default"
    lease_name: str = "lockstep"
    identity: str = "lockstep"
    kubeconfig: str | None = None
    host: str | None = None
    port: int = METRICS_PORT


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def parse(arguments: list[str]) -> Settings:
    parser = argparse.ArgumentParser("lockstep_operator.kube")
    add = parser.add_argument
    add("--trainer-image", required=True, help="for jobs that name no image")
    add("--agent-image", default=Settings.agent_image, help="for InPlace jobs: this operator's")
    add("--gpu-resource", default=Settings.gpu_resource)
    add("--image-pull-secrets", type=_names, default=(), help="for workers, separated by commas")
    add("--worker-defaults", type=json.loads, default={}, help="part of a pod spec, as JSON")
    add("--default-requests", type=json.loads, default=_DEFAULT_REQUESTS, help="as JSON")
    add("--network-policy", action=argparse.BooleanOptionalAction, default=True)
    add("--metrics-from", type=json.loads, default=[], help="NetworkPolicy peers, as JSON")
    add("--default-storage", type=DefaultStorage.model_validate_json, help="as JSON")
    add("--results-size", default=Settings.results_size, help="for each job with no storage")
    add("--results-storage-class", default="", help="default: the cluster's")
    add("--results-defaults", type=json.loads, default={}, help="part of a pod spec, as JSON")
    add("--faulty-nodes", type=Signals.model_validate_json, default=Signals(), help="as JSON")
    add("--namespaces", type=_names, default=(), help="separated by commas (default: all)")
    add("--lease-namespace", default=Settings.lease_namespace)
    add("--lease-name", default=Settings.lease_name)
    add("--identity", default=os.environ.get("POD_ID") or f"{socket.gethostname()}-{os.getpid()}")
    add("--kubeconfig", help="default: the pod's service account")
    add("--host", help="the address for probes and metrics (default: all)")
    add("--port", type=int, default=Settings.port)
    return Settings(**vars(parser.parse_args(arguments)))
