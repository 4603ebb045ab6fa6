"""`spec.autoResume`: whether to protect a framework's training that the script has not asked for.

The script was right without Lockstep, so nothing here may make it fail. What is known to be in the
way at the start leaves the training alone. Any later trouble starts the script again without it.
"""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator

from lockstep.errors import BadInput, CannotLoad, DeviceFault, InexactRecovery, is_from_peer
from lockstep.notices import warn
from lockstep.protocol.rank_messages import Raised
from lockstep.recovery.link import settings
from lockstep.script import session, trial
from lockstep.text import shortened

OLDEST_TORCH = "2.6"
_OFF = "autoResume is off: turn it on, or add the line that calls Lockstep's resume"
_UNPROTECTED = "Unprotected"
_OUT_OF_MEMORY = (
    "the GPU ran out of memory while Lockstep held the model of a finished training: give what"
    " follows the training a script of its own"
)
_OWN_LOOP = (
    "this Trainer runs beside a loop that calls lockstep.resume: add the line that calls Lockstep's"
    " resume to it, unless that loop is still under way"
)

_is_left_to_script = False
_is_training = False
_holds_finished = False


def leave_to_script() -> None:
    """It has a loop of its own, whose end Lockstep cannot see. A Trainer may be a part of that."""
    global _is_left_to_script
    _is_left_to_script = True


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def too_old(package: str, oldest: str) -> str | None:
    """Says so if the imported package is."""
    version = sys.modules[package].__version__
    if _release(version) >= _release(oldest):
        return None
    return f"{package} {version} is older than Lockstep supports: install {oldest} or newer"


def apart_from_job(ranks: int, cure: str) -> str | None:
    """Says so if a Trainer with that many ranks is not the whole job's."""
    given = settings() or {}
    least = given.get("workers", 1) * (given.get("ranks", 1) if "RANK" in os.environ else 1)
    if ranks >= max(least, int(os.environ.get("WORLD_SIZE", 1))):
        return None
    return f"the Trainer has {ranks} of the job's ranks: {cure}"


def decline(why: str) -> None:
    """Leaves a training unprotected, and has the status say why."""
    if agent := session.connect():
        agent.note_unprotected(why)


def applies(obstacle: str | None) -> bool:
    """Whether to protect a training that is about to begin."""
    given, agent = settings() or {}, session.connect()
    if agent is None or _is_training:
        return False
    if not given.get("autoResume"):
        decline(_OFF)
    elif _is_left_to_script:
        warn(f"not protected: {_OWN_LOOP}")
    elif why := too_old("torch", OLDEST_TORCH) or obstacle:
        if trial.is_on():
            raise BadInput(f"the script is not protected: {why}")
        decline(why)
    else:
        return True
    return False


@contextlib.contextmanager
def training(*, is_automatic: bool) -> Iterator[None]:
    """Around a framework's training. A Trainer that runs within it is left alone."""
    global _is_training, _holds_finished
    was_training, _is_training = _is_training, True
    try:
        yield
        _holds_finished |= is_automatic
    except Exception as error:
        if is_automatic and not trial.is_on() and (why := _own_trouble(error)):
            _give_up(why)
        raise
    finally:
        _is_training = was_training


def _own_trouble(error: Exception) -> str | None:
    """What has gone wrong, unless it would have without Lockstep too."""
    if is_from_peer(error) or isinstance(error, DeviceFault):
        return None
    if isinstance(error, BadInput | InexactRecovery | CannotLoad):
        return str(error)
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if not (modules[-1].startswith("lockstep.") or "lockstep.script.state" in modules):
        return None
    traceback.print_exception(error)
    return f"keeping the training state has failed with {error!r}"


def explain_uncaught(error: BaseException) -> Raised | None:
    """For an error that ends the script, if it may be protection's doing."""
    if _holds_finished and type(error).__name__ == "OutOfMemoryError" and not trial.is_on():
        return Raised(_UNPROTECTED, _OUT_OF_MEMORY)
    return None


def _give_up(why: str) -> None:
    """Without unwinding, since the script could catch the error and go on half restored."""
    if agent := session.current():
        agent.report_exit(Raised(_UNPROTECTED, shortened(why, 1200, 400)))
        sys.stdout.flush()
        os._exit(1)
