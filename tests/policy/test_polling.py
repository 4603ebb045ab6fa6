"""Whom the operator gives up on, when workers do not answer."""

import asyncio

import pytest

from lockstep_api.report import Report
from lockstep_operator import polling
from lockstep_operator.policy.model import Worker
from tests.policy.world import TRAIN, running

NODES = "abab"


@pytest.mark.parametrize(
    ("silent", "accused", "cut_off", "is_silent"),
    [
        ([], [], [], False),
        ([], [1], [], False),  # only its peers cannot reach it
        ([1], [], [], False),  # only the operator cannot
        ([1], [1], [1], False),
        ([1, 3], [1], [1, 3], False),
        ([0, 2], [0], [0, 2], False),
        ([0, 2], [], [], False),
        ([0, 1, 2, 3], [], [], True),
    ],
)
def test_a_dead_node_takes_one_poll(monkeypatch, silent, accused, cut_off, is_silent):
    async def get(address, _):
        if address[1] in silent:
            return await asyncio.sleep(0.03)
        return Report(job_uid="uid", unreachable=[(n, 0) for n in accused]).to_json().encode()

    monkeypatch.setattr(polling, "get", get)
    monkeypatch.setattr(polling, "_SECOND_CALL_SECONDS", 0.01)
    monkeypatch.setattr(polling, "_WITNESS_SECONDS", 0)
    workers = [Worker(n, 0, node, "host:1", ("host", n), True) for n, node in enumerate(NODES)]
    poll = asyncio.run(polling.poll(running(workers=4, **TRAIN).job, workers))
    assert (sorted(index for index, _ in poll.cut_off), poll.is_silent) == (cut_off, is_silent)
