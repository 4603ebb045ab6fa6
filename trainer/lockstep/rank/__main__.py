"""The entry point of a recipe's fork server, and then of each rank that it forks."""

import importlib
import signal
import sys

from lockstep.protocol.rank_messages import Exiting, Raised
from lockstep.recovery import link, preload
from lockstep.recovery.forkserver import ForkServer
from lockstep_api import missing_extra
from lockstep_api.ledger import BAD_INPUT


def _preload(recipe: str) -> None:
    """A new rank is then ready in milliseconds. No user code runs."""
    preload.load("lockstep.rank.preload", [], {})
    if recipe == "language_model":  # which would add seconds to each recovery
        preload.load("transformers", ["AutoModelForCausalLM", "AutoTokenizer"], {})
        preload.load("lockstep.recipes.language_model", [], {})


def run_rank() -> None:
    given = link.settings()
    assert given
    agent = link.Link.connect(given, can_abort=True)
    try:
        rank = importlib.import_module("lockstep.rank.main")
    except ImportError as error:
        message = f"the trainer cannot start ({error}); {missing_extra(error.name, 'trainer')}"
        agent.send(Exiting(Raised(BAD_INPUT, message)))
        sys.exit(1)
    rank.main(agent)


if __name__ == "__main__":
    # A signal may reach every process of a pod, and a hand-over then needs this one.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    _, descriptor, recipe = sys.argv
    del sys.argv[1:]
    _preload(recipe)
    ForkServer(int(descriptor)).serve()
    run_rank()
