"""Starts one rank's script again and again, from a process that has imported its libraries.

It has the rank's variables from its own start, since libraries read them on import. It answers the
agent's requests, one JSON object a line: to preload more, and to start the script.
"""

import contextlib
import gc
import importlib.machinery
import importlib.util
import json
import os
import runpy
import socket
import sys
import warnings
from typing import Any

from lockstep.errors import BadInput
from lockstep.script import accelerate_launch, hooks, preload
from lockstep.script.imports import watcher


class _Server:
    """Its `serve` returns only in a process that is to run the script."""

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
        obstacle = preload.obstacle_to_forking()
        gc.freeze()  # or a child's collections would copy every page of this heap
        self._say(obstacle=obstacle)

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


def _preload_leading_imports(path: str | None) -> None:
    gc.disable()
    for module, names in preload.leading_imports(path) if path else ():
        preload.load(module, names, {})
    if any(name.startswith("torch.") for name in sys.modules):
        # Every optimizer imports the first on its first use.
        for module in ("torch._dynamo", "lockstep.script.state"):
            preload.load(module, [], {})
    gc.enable()


def _file_of(module: str) -> str | None:
    """Not within a package, whose own code would run first."""
    spec = None if "." in module else importlib.util.find_spec(module)
    return spec.origin if spec and not spec.submodule_search_locations else None


def _run_script(target: str, is_module: bool) -> None:
    """In the real `__main__`, so that its classes can be pickled, and to a normal exit."""
    if is_module or os.path.isdir(target):
        runpy._run_module_as_main(target if is_module else "__main__")  # type: ignore[attr-defined]
        return
    path = os.path.abspath(target)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise BadInput(f"spec.command: cannot open {target}: {error.strerror}") from None
    names = vars(sys.modules["__main__"])
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(source, path, "exec", dont_inherit=True), names)


def main() -> None:
    hooks.install()
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking would spoil forks
    _, descriptor, kind, *words = sys.argv
    if kind == "accelerate":
        kind, words = accelerate_launch.apply(words)
    is_module, target = kind == "module", words[0]
    sys.argv = ["-m", *words[1:]] if is_module else words
    if sys.path[0] == "":  # unless -P has left it out
        script = os.path.realpath(target)
        folder = script if os.path.isdir(script) else os.path.dirname(script)
        sys.path[0] = os.getcwd() if is_module else folder
    _preload_leading_imports(_file_of(target) if is_module else target)
    _Server(int(descriptor)).serve()
    watcher.restart()
    importlib.invalidate_caches()
    _name_process()
    hooks.begin_rank()
    _run_script(target, is_module)
