"""The ranks' own connections: large messages, lost peers, and callers that are no ranks."""

import socket
import threading

import pytest

from lockstep.collectives.mesh import Mesh
from lockstep.errors import Interrupted
from tests.harness.ranks import on_ranks

LARGER_THAN_THE_BUFFERS = 2**25


def swap(group, mesh, size):
    peers = set(range(group.size)) - {group.rank}
    received = {peer: bytearray(size) for peer in peers}
    outgoing = dict.fromkeys(peers, memoryview(bytes([group.rank + 1]) * size))
    mesh.start(outgoing)
    mesh.finish(outgoing, {peer: memoryview(data) for peer, data in received.items()})
    return all(data.count(peer + 1) == size for peer, data in received.items())


def swap_large_messages(group):
    return swap(group, group.mesh(), LARGER_THAN_THE_BUFFERS)


def test_ranks_that_all_send_a_large_message_do_not_wait_for_each_other():
    assert all(on_ranks(3, swap_large_messages))


def wait_for_a_peer(group, is_closed):
    """Rank 1 sends nothing, and waits in a barrier until rank 0 has left."""
    mesh = group.mesh()
    if group.rank == 1:
        if is_closed:
            mesh.close()
        with pytest.raises(Interrupted):
            group.barrier()
        group.signals.unblock()
        return None
    if not is_closed:
        threading.Timer(0.2, group.signals.unblock).start()  # as its agent would
    try:
        mesh.finish({}, {1: memoryview(bytearray(1))})
    except Interrupted as error:
        return str(error)
    finally:
        group.signals.unblock()
    return "the wait ended with no error"


@pytest.mark.parametrize("is_closed", [True, False], ids=["dead", "stopped"])
def test_a_wait_for_a_lost_peer_ends(is_closed):
    assert "no connection to another rank" in on_ranks(2, wait_for_a_peer, is_closed)[0]


def connect_after_strangers(group):
    def gather(value):
        if value and group.rank == 0:
            for greeting in (b"", b"GET / HTTP/1.0\r\n\r\n", bytes(16) + b"\x01"):
                with socket.create_connection(value[:2]) as stranger:
                    stranger.sendall(greeting)
        return group.gather(value)

    mesh = Mesh()
    mesh.connect(group._backend.host, group.rank, gather)
    return group._backend.host, swap(group, mesh, 10)


def test_the_mesh_listens_where_gloo_does_and_admits_only_ranks():
    assert on_ranks(2, connect_after_strangers) == [("127.0.0.1", True)] * 2
