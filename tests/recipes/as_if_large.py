"""As a job's `sitecustomize`, it makes a small state behave like a large one, in every process.

With $SLOWDOWN, each byte that is copied, sent, checked or freed takes that many times as long as on
a server. With $FREE_BYTES, that is all the memory that the pod has left.
"""

import ctypes
import os
import socket
import sys
import threading
import time

from lockstep.protocol import pieces

SLOWDOWN = float(os.environ.get("SLOWDOWN", 0))
COPIED, CHECKED, FREED = 2e9, 1e10, 1e10  # bytes a second
_busy = threading.Lock()


def take(nbytes, rate):
    if nbytes >= 4096:
        with _busy:
            time.sleep(SLOWDOWN * nbytes / rate)


def slow_down(owner, name, nbytes):
    call = getattr(owner, name)

    def slowly(*arguments):
        result = call(*arguments)
        take(nbytes(result, *arguments), COPIED)
        return result

    setattr(owner, name, slowly)


def close_slowly(descriptor, close=os.close):
    if os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:"):
        time.sleep(SLOWDOWN * 512 * os.fstat(descriptor).st_blocks / FREED)
    close(descriptor)


def watch_imports(event, arguments):
    """That module loads torch, so it is patched once something else has imported it."""
    module = sys.modules.get("lockstep.state.fingerprint") if event == "import" else None
    if hasattr(module, "_digest") and not hasattr(module, "is_slow"):
        module.is_slow, digest = True, module._digest
        module._digest = lambda tensor: take(module.local(tensor).nbytes, CHECKED) or digest(tensor)


if SLOWDOWN:
    pieces.PIECE_BYTES = 2**16
    slow_down(os, "pwritev", lambda count, *_: count)
    slow_down(os, "preadv", lambda count, *_: count)
    # By its flag, since gradients travel too.
    slow_down(socket.socket, "recv_into", lambda count, *given: count * (len(given) == 4))
    slow_down(ctypes, "memmove", lambda _, target, source, count: count)
    os.close = close_slowly
    sys.addaudithook(watch_imports)
if "lockstep.agent" in sys.orig_argv:
    from lockstep.agent import host_memory
    from lockstep.storage import multipart

    multipart.PART_BYTES = pieces.PIECE_BYTES
    if free := os.environ.get("FREE_BYTES"):
        host_memory.usage = lambda *_: host_memory.Usage(int(free), 0, 0)
