"""A cluster in a few dicts, for driving the policy through time."""

import dataclasses
from datetime import UTC, datetime, timedelta

from lockstep_api.job import Job
from lockstep_api.spec import Spec
from lockstep_api.status import Status
from lockstep_operator.policy.decide import decide
from lockstep_operator.policy.model import RESULTS_POD, Create, Delete, Exit, Facts, Publish, Worker
from tests.harness.jobs import train

COMMAND, TRAIN = {"command": ["x"]}, {"train": train()}


class World:
    def __init__(self, **spec):
        self.job = Job("job", "default", "uid", Spec.model_validate(spec))
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.workers, self.created, self.rosters = {}, [], []
        self.results_created = []
        self.moves = 0
        self.facts = Facts()

    @property
    def status(self):
        return self.job.status

    def live(self):
        return sorted(id for id, w in self.workers.items() if not (w.exit or w.deleting))

    def change(self, id, **fields):
        self.workers[id] = dataclasses.replace(self.workers[id], **fields)

    def run(self, *ids, warm=True, node=None):
        for id in ids or self.live():
            self.change(
                id, node=node or self.workers[id].node or "node", address="host:1", warm=warm
            )

    def end(self, id, code, **fields):
        self.change(id, exit=Exit(code, **{"at": self.now} | fields))

    def delete(self, id):
        self.change(id, delete_by=self.now + timedelta(seconds=30))

    def edit(self, **fields):
        self.job.spec = self.job.spec.model_copy(update=fields)
        self.job.generation += 1

    def know(self, **facts):
        self.facts = dataclasses.replace(self.facts, **facts)

    def decide(self, view=None):
        decision = decide(
            self.job, (self.workers if view is None else view).values(), self.now, self.facts
        )
        # Through JSON, since that is all that an operator has after a restart.
        self.job.status = Status.model_validate_json(decision.status.to_json())
        self.moves += sum(event.reason == "WorkerMoved" for event in decision.events)
        return decision

    def results_pod(self, **fields):
        """Changes the newest, and returns it."""
        *older, newest = self.facts.results_pods
        self.know(results_pods=(*older, newest := dataclasses.replace(newest, **fields)))
        return newest

    def apply(self, action):
        pods = self.facts.results_pods
        if isinstance(action, Create) and action.index == RESULTS_POD:
            self.results_created.append(action)
            self.know(results_pods=(*pods, Worker(RESULTS_POD, action.incarnation)))
        elif isinstance(action, Delete) and action.worker[0] == RESULTS_POD:
            self.know(results_pods=tuple(pod for pod in pods if pod.id != action.worker))
        elif (
            isinstance(action, Create)
            and (id := (action.index, action.incarnation)) not in self.workers
        ):
            self.workers[id] = Worker(*id)
            self.created.append(action)
        elif isinstance(action, Delete) and action.worker in self.workers:
            worker = self.workers[action.worker]
            if worker.exit or not worker.node:
                del self.workers[action.worker]
            elif not worker.deleting:
                self.delete(action.worker)
        elif isinstance(action, Publish) and action.leader in self.workers:
            self.change(action.leader, roster_generation=action.roster.generation)
            self.rosters.append(action)

    def settle(self, seconds=0):
        self.now += timedelta(seconds=seconds)
        for _ in range(10):
            before, decision = self.status, self.decide()
            for action in decision.actions:
                self.apply(action)
            if not decision.actions and self.status == before:
                return decision
        raise AssertionError("the policy does not come to rest")


def running(**spec):
    world = World(**spec)
    world.settle()
    world.run()
    world.settle()
    return world
