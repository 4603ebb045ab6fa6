"""A script's trainings, one after another: stages, folds or trials.

The state holds how each finished one ended. A restart gives that back at once, so the code between
two trainings sees the same results, and only the last one trains.
"""

import os
from collections.abc import Callable
from typing import Any

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.protocol.rank_messages import Join
from lockstep.recovery.recovery import Options, Recovery
from lockstep.reporting import client
from lockstep.script import auto_resume, checks, entropy, hooks, loaders, peers, session
from lockstep.script.items import FINISHED, RESUMED, Item, Tree
from lockstep.state import packing
from lockstep.tracking import frames
from lockstep.tracking.ownership import Ownership

CHECK_REPLICAS_EVERY_STEPS = 500
_FINISHED_BYTES = 8 * 2**30
_LATER_SCRIPT = (
    "the job keeps the state of the command's first script that trains, and this is a later one:"
    " give each a job of its own"
)


class _Finished(Item):
    """An item of the state. None stands for a training that a restart has to do again."""

    def __init__(self) -> None:
        super().__init__(None)
        self.states: list[Tree | None] = []

    def remember(self) -> None:
        self._remembered = list(self.states)

    def load_state_dict(self, saved: Any) -> None:
        """They were read at the first `resume`."""

    def add(self, state: Tree | None) -> None:
        if state is None or packing.nbytes([*self.states, state]) > _FINISHED_BYTES:
            warn(
                f"training {len(self.states) + 1} of the script is sharded, or the finished ones"
                f" take more than {_FINISHED_BYTES >> 30} GiB, so a restart will train it again"
            )
            state = None
        self.states.append(packing.map_tensors(state, packing.once_if_tied(packing.cpu_copy)))


class Turn:
    """One training's part in the job."""

    def __init__(self, owner: Ownership, options: Options) -> None:
        self.owner = owner
        self.options = options
        self.recovery: Recovery | None = None
        """None outside an InPlace job, and for a training that had finished."""
        self.ended_as: Tree | None = None
        """The last state of one that had finished."""
        self.is_first = True
        """Whether it is the first that this process trains, and so the one that is restored."""
        self.follows = 0, 0
        """The step and the phase at which the one before it has ended."""
        self.finished = _finished
        self.job_uid = ""
        self.allows_inexact_recovery = False
        self.is_automatic = False
        """Whether `autoResume` has begun it, and not the script."""
        self.resumed_from: Tree = {}
        """What a restart needs of the framework's own checkpoint, if it began from one."""
        self.end: Callable[[], tuple[Tree | None, tuple[int, int]]] | None = None
        """Ends it. Returns its last state, and that state's step and phase."""

    def peek(self) -> Tree | None:
        """The state that it will be given, perhaps without its tensors."""
        return self.recovery.peek() if self.recovery and self.is_first else self.ended_as

    def read(self, name: str) -> Any:
        """One item of that state, with its tensors."""
        return self.recovery.peek_at(name) if self.recovery else (self.ended_as or {})[name]


_finished = _Finished()
_turns: list[Turn] = []
_recovery: Recovery | None = None


def begin(
    checkpoint_every_seconds: float,
    package: str,
    *,
    second_copy: bool = True,
    is_automatic: bool = False,
) -> Turn:
    """On every rank, once the process group exists. `package` is the one that calls `resume`."""
    if not (isinstance(checkpoint_every_seconds, int | float) and checkpoint_every_seconds > 0):
        raise BadInput("lockstep.resume: checkpoint_every_seconds must be a number above 0")
    hooks.install()
    session.catch_up()
    loaders.begin_training()
    entropy.end_of_setup()
    options = Options(checkpoint_every_seconds, CHECK_REPLICAS_EVERY_STEPS, second_copy)
    turn = Turn(Ownership(package), options)
    if (agent := session.connect()) is None:
        if client.VARIABLE in os.environ:
            warn("lockstep.resume restores nothing without spec.restartStrategy: InPlace")
        return turn
    checks.one_group()
    join = Join(is_automatic=is_automatic, rank=peers.rank())
    if (recovery := _join(agent, options, join)) is None:
        auto_resume.decline(_LATER_SCRIPT)
        return turn
    agent.unprotected = None
    turn.is_automatic = is_automatic
    turn.job_uid = recovery.round.start.job_uid
    turn.allows_inexact_recovery = recovery.round.start.allows_inexact_recovery
    if _turns:
        turn.follows = _end(_turns[-1])
    turn.is_first = not any(one.recovery for one in _turns)
    if len(_turns) < len(_finished.states):
        turn.ended_as = _finished.states[len(_turns)]
    else:
        turn.recovery = recovery
    _turns.append(turn)
    if (turn.peek() or {}).get(RESUMED):
        turn.resumed_from = turn.read(RESUMED)
    return turn


def _end(last: Turn) -> tuple[int, int]:
    """Returns the step and the phase that it has reached."""
    end, last.end = last.end, None
    if end is None:  # its framework found nothing to train, and will again after a restart
        _finished.states += [None] * bool(last.recovery)
        last.recovery = None
        return last.follows
    state, reached = end()
    if last.recovery:
        _finished.add(state)
    return reached


def _join(agent: session.Session, options: Options, join: Join) -> Recovery | None:
    """None if the job's state is that of an earlier script of the command."""
    global _recovery
    if _recovery is None:
        agent.link.send(join)
        if (signals := agent.link.next_round()) is None:
            return None
        agent.has_resumed = True
        _recovery = Recovery(agent.link, options)
        _recovery.enter(peers.DefaultGroup(signals))
        if (_recovery.peek() or {}).get(FINISHED):
            _finished.states = _recovery.peek_at(FINISHED)
    return _recovery


def calling_package(*skipped: str) -> str:
    """That of the code which has called Lockstep, or else one of the `skipped` packages. It is the
    user's, even if it is installed."""
    names = (
        one.f_globals.get("__package__") or one.f_globals.get("__name__", "")
        for one in frames.stack()
    )
    packages = [str(name).partition(".")[0] for name in names]
    return next((one for one in reversed(packages) if one not in skipped), "__main__")
