"""Starts a program again and again, from a process that has imported its libraries.

It answers the agent's requests, one JSON object a line: to preload more, and to start the program.
"""

import contextlib
import json
import os
import socket
import sys
import warnings
from typing import Any

from lockstep.recovery import preload


class ForkServer:
    """Its `serve` returns only in a process that is to run the program."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._requests = self._socket.makefile("rb")

    def serve(self) -> None:
        self._settle()
        for request in map(json.loads, self._requests):
            if "modules" in request:
                self._preload(request["modules"], request["variables"])
            elif request["cold"] or self._fork():
                self._requests.close()
                self._socket.close()
                os.environ.update(request["variables"])
                _name_process()
                return
        os._exit(0)

    def _say(self, **message: Any) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _preload(self, modules: list[str], variables: dict[str, dict[str, str]]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for module in modules:
                if module not in sys.modules:
                    preload.load(module, [], variables.get(module.partition(".")[0], {}))
        self._settle()

    def _settle(self) -> None:
        self._say(obstacle=preload.obstacle_to_forking())

    def _fork(self) -> bool:
        """Twice, so that the agent becomes the parent, and hears of an exit while this is busy."""
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the idle threads of numpy's BLAS
            if middle := os.fork():
                os.waitpid(middle, 0)
                return False
            if pid := os.fork():
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                self._say(pid=pid)
                os._exit(0)
        os.setpgid(0, 0)
        _reseed()
        return True


def _reseed() -> None:
    """As unseeded as in a new process. Python's own generator sees to that by itself."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _name_process() -> None:
    """For `top` and `pkill`: its command line is the same as the fork server's."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(f"trainer-rank{os.environ['RANK']}")
