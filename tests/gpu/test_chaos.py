"""The faults of `tests/recovery/test_chaos.py`, on NCCL, where a survivor only waits."""

import pytest

from tests.gpu.jobs import on_gpus
from tests.harness import chaos, clients
from tests.harness.clients import Script, ordeal, sharded_loop

SOAK = pytest.mark.soak


@pytest.mark.parametrize(
    "client",
    [
        pytest.param(clients.IN_PLACE, id="in place", marks=SOAK),
        pytest.param(clients.HAND_OVER, id="hand-over", marks=SOAK),
        pytest.param(sharded_loop("fsdp", chaos.FEW[:2], 2), id="fsdp", marks=SOAK),
        pytest.param(sharded_loop("head", chaos.FEW[:2], 2), id="sharded head", marks=SOAK),
        pytest.param(sharded_loop("bmuf", chaos.FEW[:2], 2), id="bmuf", marks=SOAK),
        pytest.param(Script("plain.py --gpu", count=5), id="script"),
        pytest.param(Script("sharded.py --gpu", is_sharded=True), id="sharded script", marks=SOAK),
    ],
)
def test_random_faults_change_no_bit(start, tmp_path, client):
    faults, spec = client.plan(seed=0)
    ordeal(start, tmp_path, client, faults, *on_gpus(spec))
