"""The interface that gloo is given in a pod."""

import socket

import pytest

from lockstep.agent import rank_defaults
from tests.agent.test_supervisor import job

POD = {"LOCKSTEP_POD_IP": "127.0.0.1"}


@pytest.mark.parametrize(
    ("hostname", "environment", "interface"),
    [
        ("127.0.0.1", POD, None),
        ("127.0.1.1", POD, "lo"),  # as a Debian node's name resolves, under hostNetwork
        ("127.0.1.1", POD | {"GLOO_SOCKET_IFNAME": "ib0"}, None),
        ("127.0.1.1", {}, None),
    ],
)
def test_gloo_gets_the_pods_interface_if_the_hostname_leads_elsewhere(
    monkeypatch, hostname, environment, interface
):
    monkeypatch.setattr(socket, "gethostname", lambda: hostname)
    assert rank_defaults.of(job(), environment).get("GLOO_SOCKET_IFNAME") == interface
