"""Unblocks gloo, which has no abort of its own.

A rank that does not talk to the dead one directly can stay blocked for the group's whole timeout,
and a stopped peer gives no error at all. Shutting the group's sockets down ends both waits.
"""

import contextlib
import os
import select
import socket
import stat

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


def shut_down(descriptors: set[Descriptor]) -> None:
    for number, inode in descriptors:
        with contextlib.suppress(OSError):
            copy = os.dup(number)
            try:
                if os.fstat(copy).st_ino == inode:
                    _shut_down_if_connected(copy)
            finally:
                os.close(copy)


def _shut_down_if_connected(number: int) -> None:
    connection = socket.socket(fileno=number)
    try:
        connection.getpeername()  # fails for the listener, whose loss gloo would not survive
        if connection.family != socket.AF_UNIX:
            connection.shutdown(socket.SHUT_RDWR)
    finally:
        connection.detach()
