"""Unblocks gloo, which has no abort of its own.

A rank that does not talk to the dead one directly can stay blocked for the group's whole timeout,
and a stopped peer gives no error at all. Shutting the group's sockets down ends both waits.
"""

import contextlib
import os
import select
import socket
import stat
from collections.abc import Iterator

Descriptor = tuple[int, int]
"""A number and an inode, since numbers are reused."""


def open_sockets() -> set[Descriptor]:
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found.add((int(name), status.st_ino))
    return found


def is_closed(descriptor: Descriptor) -> bool:
    """By the peer, or by gloo after an error."""
    number, inode = descriptor
    poll = select.poll()
    poll.register(number, getattr(select, "POLLRDHUP", select.POLLHUP))
    try:
        return bool(poll.poll(0)) or os.fstat(number).st_ino != inode
    except OSError:
        return True


def listening_host(descriptor: Descriptor) -> str | None:
    """None unless it is a TCP listener."""
    with contextlib.suppress(OSError), _borrowed(descriptor) as borrowed:
        if _is_tcp(borrowed) and not _is_connected(borrowed) and borrowed.getsockname()[1]:
            return str(borrowed.getsockname()[0])
    return None


def shut_down(descriptors: set[Descriptor]) -> None:
    for descriptor in descriptors:
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            # Not the listener, whose loss gloo would not survive.
            if _is_tcp(connection) and _is_connected(connection):
                connection.shutdown(socket.SHUT_RDWR)


def _is_tcp(one: socket.socket) -> bool:
    return one.family in (socket.AF_INET, socket.AF_INET6) and one.type == socket.SOCK_STREAM


def _is_connected(one: socket.socket) -> bool:
    try:
        one.getpeername()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _borrowed(descriptor: Descriptor) -> Iterator[socket.socket]:
    """Through a copy of the descriptor, since its owner may close it at any time."""
    number, inode = descriptor
    copy = os.dup(number)
    try:
        if os.fstat(copy).st_ino != inode:
            raise OSError("the socket has been closed")
        borrowed = socket.socket(fileno=copy)
        try:
            yield borrowed
        finally:
            borrowed.detach()
    finally:
        os.close(copy)
