"""The entry point of a script's fork server, and then of each process that it forks.

It has the rank's variables from its own start, since libraries read them on import.
"""

import ast
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator

from lockstep.errors import BadInput
from lockstep.recovery import preload
from lockstep.recovery.forkserver import ForkServer
from lockstep.script import accelerate_launch, hooks
from lockstep.script.imports import watcher


def _leading_imports(path: str) -> Iterator[tuple[str, list[str]]]:
    """Each module and its names, up to the first line of the script that could affect an import."""
    try:
        with open(path, "rb") as file:
            body = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return  # running it will say what is wrong
    for node in body:
        if isinstance(node, ast.Import):
            imports = [(alias.name, list[str]()) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports = [(node.module, [alias.name for alias in node.names])]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        else:
            return
        for module, names in imports:
            if not preload.may_preload(module):
                return
            yield module, names


def _preload_leading_imports(path: str | None) -> None:
    for module, names in _leading_imports(path) if path else ():
        preload.load(module, names, {})
    if any(name.startswith("torch.") for name in sys.modules):
        # Every optimizer imports the first on its first use.
        for module in ("torch._dynamo", "lockstep.script.loop"):
            preload.load(module, [], {})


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
    ForkServer(int(descriptor)).serve()
    watcher.restart()
    importlib.invalidate_caches()
    hooks.begin_rank()
    _run_script(target, is_module)
