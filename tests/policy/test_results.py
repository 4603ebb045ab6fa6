"""The life of the pod that keeps the files of a job with no storage."""

import pytest

from lockstep_api.report import Report
from lockstep_operator.policy.model import RESULTS_POD, Create, Why
from tests.policy.world import COMMAND, TRAIN, World, running

ON_DISK, ON_CLAIM = "pod://results", "pvc://results/run"


def keeping(location, **spec):
    world = running(**COMMAND | spec)
    world.results_pod(node="other", address="host", location=location)
    world.settle()
    return world


def finish(world, **report):
    world.end((0, 0), 0, report=Report(job_uid="uid", **report))
    world.settle()
    assert world.status.state == "Succeeded"


def test_it_is_created_once_a_worker_has_a_node_and_never_for_a_job_with_storage():
    world = World(**COMMAND)
    world.settle()
    assert world.results_created == []
    world.run()
    world.settle()
    assert world.results_created == [Create(RESULTS_POD, 0)]

    world = World(**COMMAND)
    world.know(durable=True)
    world.settle()
    world.run()
    world.settle()
    assert world.results_created == []


def test_one_with_no_claim_outlives_the_workers_and_its_loss_is_told():
    world = keeping(ON_DISK)
    finish(world)
    world.settle(10**6)
    assert len(world.facts.results_pods) == 1 and world.status.run_folder == ON_DISK
    world.know(results_pods=())
    assert [event.reason for event in world.decide().events] == ["ResultsLost"]
    world.settle()
    assert world.status.run_folder is None and len(world.results_created) == 1


def test_one_with_a_claim_runs_only_while_workers_do():
    world = keeping(ON_CLAIM)
    world.edit(suspend=True)
    world.settle()
    assert world.facts.results_pods
    world.end((0, 0), 143)
    world.settle()
    assert world.facts.results_pods == () and world.status.run_folder == ON_CLAIM
    world.edit(suspend=False)
    world.settle()
    world.run()
    world.settle()
    assert [pod.incarnation for pod in world.facts.results_pods] == [1]


def test_one_on_a_lost_node_is_replaced_elsewhere_and_a_stuck_claim_is_given_up():
    world = keeping(ON_CLAIM)
    world.results_pod(node_lost=True)
    world.settle()
    assert world.results_created[-1] == Create(RESULTS_POD, 1, "other")
    world.results_pod(location=ON_CLAIM, waiting=Why("Unschedulable", "the claim is in use"))
    world.settle()
    assert world.status.message == "results are not being kept: the claim is in use"
    world.settle(120)
    assert world.status.bookkeeping.results.without_claim and len(world.results_created) == 3


def test_a_pod_that_is_lost_just_before_the_end_does_not_leave_the_job_completed():
    world = keeping(ON_DISK)
    world.know(results_pods=())
    world.settle()
    finish(world)
    assert (world.status.reason, world.status.run_folder) == ("ResultsIncomplete", None)


@pytest.mark.parametrize(("silent", "is_replaced"), [(0, False), (1, True)])
def test_a_silent_neighbour_condemns_it_only_if_worker_0_can_fill_a_new_one(silent, is_replaced):
    world = keeping(ON_DISK, workers=2, restartStrategy="InPlace")
    world.change((silent, 0), node="other")
    world.know(cut_off=frozenset({(silent, 0)}))
    world.settle()
    assert len(world.results_created) == 1 + is_replaced


def test_a_job_whose_files_are_not_all_kept_says_so_in_its_reason():
    finish(world := keeping(ON_DISK), results_trouble="no room for model.pt")
    assert world.status.reason == "ResultsIncomplete"
    assert world.status.message.endswith("not all results are kept: no room for model.pt")


def test_an_image_with_a_released_agent_gets_no_pod_that_would_stay_empty():
    world = running(**TRAIN)
    world.know(report=Report(job_uid="uid", phase="Training"))
    world.settle()
    world.settle()
    assert world.facts.results_pods == () and "rebuild the image" in world.status.message
