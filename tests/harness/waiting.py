import socket
import time


def wait_for(check, what, timeout=60, explain=lambda: ""):
    """The first true value of `check`. The timeout only ends a test that would never pass."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what}\n{explain()}")
        time.sleep(0.05)
    return value


def free_port():
    """From below the ephemeral range, where no outgoing connection can take it meanwhile."""
    while True:
        port = 10000 + time.perf_counter_ns() // 1000 % 19000
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
