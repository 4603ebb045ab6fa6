"""What becomes of a rank's process when its round ends."""

from lockstep.protocol.messages import Join, Round
from lockstep_api.job import Assignment
from lockstep_api.ledger import Way


class Participation:
    """What is known of a rank's part in one round."""

    def __init__(self, round: Round) -> None:
        self.round = round
        self.planned_end = round.transfer_only
        self.has_left = self.acknowledged = self.unblocked = False
        self.all_are_safe = self.all_present = False
        """As in the leader's order."""
        self.join: Join | None = None
        """Its offer for the next round, until the leader has said how this one ends."""


def way_after(job: Assignment, *, planned: bool, is_sharded: bool = False) -> Way:
    """`planned`: the round ended at a step boundary, with no collective under way."""
    setting = job.spec["train"].get("recovery", "live")
    if is_sharded:
        return "checkpoint" if setting == "checkpoint" and not planned else "handover"
    if setting == "inPlace" or (planned and (setting == "live" or not job.uses_gpus)):
        return "inPlace"
    if planned or setting == "handover":
        return "handover"
    if setting == "checkpoint":
        return "checkpoint"
    # An abort in the middle of a step has not yet been tested on real NCCL.
    return "handover" if job.uses_gpus else "inPlace"
