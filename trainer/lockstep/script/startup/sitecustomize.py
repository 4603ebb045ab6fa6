"""With this folder on PYTHONPATH, any Python can import the agent's own copy of `lockstep`."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    """Finds that one package, and none of those beside it, which are for the agent's Python."""

    @staticmethod
    def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
        beside = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        finder = importlib.machinery.PathFinder
        return finder.find_spec(name, [beside]) if name == "lockstep" else None


# A command may call older Pythons too, such as the system's.
if sys.version_info[:2] >= (3, 10):  # noqa: UP036
    sys.meta_path.insert(0, _Finder)
    importlib.import_module("lockstep.script.hooks").install()

# The image's own, which this one hides.
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
_theirs = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _theirs and _theirs.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_theirs)
    _theirs.loader.exec_module(sys.modules[__name__])
