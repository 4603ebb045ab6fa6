"""Decides whether a new job can continue an earlier one's run, and what it takes over from that."""

from typing import Any

from lockstep.storage.record import FIXED
from lockstep_api.spec import Spec
from lockstep_api.status import Status
from lockstep_client.errors import UsageError

_OF_THE_CODE = ("files", "code", "requirements", "command", "train", "suspend")


def inherited(spec: dict[str, Any]) -> dict[str, Any]:
    """All but its program, for the job of a script or a command."""
    return {field: value for field, value in spec.items() if field not in _OF_THE_CODE}


def check(name: str, old: Spec, status: Status, new: Spec) -> None:
    """Raises before anything is stopped, if the new job would lose steps or refuse the run."""
    if bool(old.train) != bool(new.train):
        kind = "a recipe" if old.train else "a command"
        raise UsageError(f"--resume {name}: that job trains {kind}, and so must this one")
    before, after = (one.train.to_wire() if one.train else {} for one in (old, new))
    for field in FIXED:
        if before.get(field) != after.get(field):
            raise UsageError(
                f"--resume {name}: spec.train.{field} cannot change within a run: change it back,"
                " or start a new run with spec.train.initFrom"
            )
    if not old.has_agent:
        raise UsageError(
            f"--resume {name}: that job has restartStrategy: Recreate, so its steps would be lost."
            " If it saves them in $LOCKSTEP_RUN_DIR, delete it, and give a new job its storage.path"
        )
    is_training = status.state in ("Running", "Recovering")
    if is_training and status.bookkeeping.saved_step is None and not old.train:
        raise UsageError(
            f"--resume {name}: Lockstep does not hold that script's state, or not yet, so its steps"
            f" would be lost. If its own checkpoint will do, first lockstep suspend {name}"
        )
