"""Says whether a crash would cost the job its steps. A pure function of a `View`."""

from lockstep.agent.leader.view import View
from lockstep_api.status import Protection

_ONE_RANK = "no second rank has the training state, so a crash goes back to {}: add a worker"


def judge(view: View, ranks: int, *, has_checkpoints: bool) -> Protection | None:
    """None while that is not known, as before the first step and during a recovery.

    `ranks` is 0 unless a round is running and some worker holds its state.
    """
    reasons = (one.member.unprotected or one.shortage for one in view.present.values())
    if why := next(filter(None, reasons), None):
        return Protection(protected=False, message=why)
    if not ranks:
        return None
    if ranks == 1:
        back_to = "the last checkpoint" if has_checkpoints else "the start"
        return Protection(protected=False, message=_ONE_RANK.format(back_to))
    return Protection(protected=True)
