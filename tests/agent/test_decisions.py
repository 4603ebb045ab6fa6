"""An agent's order has only its own part of the leader's decision, however large the job is."""

import dataclasses

from lockstep.agent.leader.decisions import MAX_PROBES, Decision, MemberId, Save
from lockstep.protocol.messages import MemberStatus, Round, encode
from lockstep.protocol.snapshots import Endpoint, RestorePlan, Snapshot, StateVersion
from lockstep_api.roster import Member

RANKS = 8


def endpoint(worker):
    return Endpoint("host", 1, f"{worker:064}")


def decision_for(workers):
    version, shards = StateVersion(5, 0, 1), workers * RANKS
    parts = [
        Snapshot("id", version, 1, shard, shards, True, endpoint(shard // RANKS))
        for shard in range(shards)
    ]
    plan = RestorePlan(Snapshot("id", version, 1, None, shards, True, endpoint(0)), parts)
    round = Round(number=2, generation=1, size=workers, writer=0, host="", state=plan.common)
    members = [MemberId((index, 0), 1) for index in range(workers)]
    return Decision(2, 1, round=round, members=members, plan=plan, save=Save(plan, 1, 1))


def order_of_third(decision, **status):
    status = {"round": 2, "round_generation": 1, "wanted_shards": [0, 9]} | status
    return decision.order_for((2, 0), MemberStatus(endpoint=endpoint(2), **status))


def test_an_order_hardly_grows_with_the_job():
    small, large = (order_of_third(decision_for(workers)) for workers in (8, 1024))
    assert len(encode(large)) < 1.02 * len(encode(small))
    assert large.place == (2, 1) and [one.shard for one in large.parts] == [0, 9]
    assert [one.shard for one in large.save.snapshots] == list(range(16, 24))


def test_a_question_of_an_earlier_round_gets_no_answer():
    assert order_of_third(decision_for(3), round=1, wanted_shards=[999]).parts == []


def test_in_a_large_job_each_agent_probes_a_few_and_each_is_probed():
    members = [Member(worker=index, incarnation=0, address="") for index in range(1000)]
    decision = dataclasses.replace(Decision(), probe=members)
    probes = [decision.order_for(member.id, None).probe for member in members[:20]]
    assert max(map(len, probes)) <= MAX_PROBES
    assert len({member.id for some in probes for member in some}) == 1000
