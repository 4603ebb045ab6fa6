"""Ends a partition between workers that the operator can both reach, by giving up on one side."""

from lockstep_api.roster import WorkerId
from lockstep_operator.policy import membership
from lockstep_operator.policy.plan import Plan

# On top of the heartbeat's timeout. A replacement cures only a fault of one pod or one node.
PATIENCE_SECONDS = 30


def review(plan: Plan) -> None:
    bookkeeping = plan.bookkeeping
    members = [member.id for member in membership.staying(bookkeeping.members)]
    apart = plan.facts.partitioned & set(members[1:])
    if not apart:
        bookkeeping.partitioned_since = None
        return
    bookkeeping.partitioned_since = bookkeeping.partitioned_since or plan.now
    if plan.passed(bookkeeping.partitioned_since, PATIENCE_SECONDS):
        bookkeeping.partitioned_since = None
        plan.given_up.add(_to_replace(plan, members, apart))


def _to_replace(plan: Plan, members: list[WorkerId], apart: frozenset[WorkerId]) -> WorkerId:
    """The leader, if the state or all the others are on the far side."""
    leader, *others = members
    is_alone = len(apart) == len(others) > 1
    return leader if is_alone or plan.state_is_missing else max(apart)
