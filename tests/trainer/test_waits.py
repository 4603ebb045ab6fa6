"""A peer that goes away in the middle of a message must not hold up the survivor."""

import threading

import pytest
import torch
import torch.distributed as dist

from lockstep.collectives import waits
from lockstep.errors import Interrupted
from tests.harness.ranks import on_ranks


def torn_message(group, leaver):
    """Whether the wait was cut short. The message is far larger than a socket's buffers."""
    message = torch.full([2**28], group.rank, dtype=torch.uint8)
    receiving = dist.irecv(message, 1) if group.rank == 0 else None
    group.barrier()
    work = receiving or dist.isend(message, 0)
    while not message[0]:
        pass
    if group.rank == leaver:
        group.signals.unblock()
        return False
    threading.Timer(0.5, group.signals.unblock).start()  # as its agent would
    try:
        with group.waiting():
            waits.wait(work)
    except Interrupted:
        return True
    finally:
        group.signals.unblock()
        group.drop()
    return False


@pytest.mark.parametrize("leaver", [0, 1], ids=["receiver", "sender"])
def test_a_wait_for_half_a_message_ends_with_the_round(leaver):
    # If the leaver is held up, the message arrives whole and there is nothing to see.
    assert any(on_ranks(2, torn_message, leaver)[1 - leaver] for _ in range(3))
