"""Random pod events, edits, stale views and operator deaths, against what must always hold."""

from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lockstep_operator.policy.model import Nodes, Why
from tests.policy.world import COMMAND, TRAIN, World

PICK = st.integers(0, 11)
NODES = ["a", "b"]


class Cluster(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from([COMMAND, TRAIN, TRAIN | {"minWorkers": 1}]),
        size=st.integers(1, 3),
        budget=st.sampled_from([0, 2]),
        started=st.booleans(),
    )
    def submit(self, kind, size, budget, started):
        self.world = World(workers=size, backoffLimit=budget, **kind)
        self.world.know(nodes=Nodes())
        self.cache, self.final = {}, None
        self.reported = set()
        self.crashed, self.disrupted = set(), set()
        self.reconcile(stale=set(), dies_after=99)
        if started:
            self.calm_down()

    def pick(self, number, wanted):
        ids = sorted(id for id, worker in self.world.workers.items() if wanted(worker))
        return [ids[number % len(ids)]] if ids else []

    def incident(self, id):
        """Whatever happens to the workers of one attempt is one incident."""
        return id[1] if self.world.job.spec.command else id

    @rule(stale=st.sets(st.integers(0, 3)), dies_after=st.sampled_from([0, 1, 2, 99, 99, 99]))
    def reconcile(self, stale, dies_after):
        """The view of `stale` indices lags, but never goes back, and has its own writes."""
        world = self.world
        lagging = {id: worker for id, worker in self.cache.items() if id[0] in stale}
        self.cache = world.workers | lagging
        decision = world.decide(self.cache)
        for action in decision.actions[:dies_after]:
            before = dict(world.workers)
            world.apply(action)
            for id in before.keys() - world.workers.keys():
                del self.cache[id]
            self.cache |= {id: w for id, w in world.workers.items() if w is not before.get(id)}
        if dies_after < len(decision.actions):
            self.cache = {}

    @rule()
    def catch_up(self):
        self.reconcile(stale=set(), dies_after=99)

    @rule()
    def start_all(self):
        for id in self.world.live():
            self.place(id)

    @rule(number=PICK, warm=st.booleans(), node=st.sampled_from(NODES))
    def start(self, number, warm, node):
        for id in self.pick(number, lambda w: not (w.exit or w.deleting or w.warm)):
            self.place(id, warm, node)

    def place(self, id, warm=True, node=NODES[0]):
        """As a scheduler would, which leaves a pod pending if no node is allowed."""
        world = self.world
        asked = next(one for one in world.created if (one.index, one.incarnation) == id)
        allowed = [one for one in (node, *NODES) if one not in asked.forbidden_nodes]
        if allowed:
            world.run(id, warm=warm, node=world.workers[id].node or allowed[0])

    @rule(faulty=st.sets(st.sampled_from(NODES)))
    def report(self, faulty):
        self.world.know(nodes=Nodes(dict.fromkeys(faulty, "bad"), (), faulty == set(NODES)))
        self.reported |= faulty

    @rule(number=PICK, code=st.sampled_from([0, 1, 137]))
    def exit(self, number, code):
        for id in self.pick(number, lambda w: w.running and not w.node_lost):
            worker = self.world.workers[id]
            if (code or self.world.job.spec.train) and not (worker.deleting or worker.disruption):
                self.crashed.add(self.incident(id))
            self.world.end(id, code)

    @rule(code=st.sampled_from([0, 1]))
    def exit_all(self, code):
        for _ in self.world.workers:
            self.exit(0, code)

    @rule(number=PICK, how=st.sampled_from(["delete", "force", "preempt", "node"]))
    def disrupt(self, number, how):
        for id in self.pick(number, lambda w: not w.deleting):
            self.disrupted.add(self.incident(id))
            if how == "force":
                del self.world.workers[id]
            elif how == "delete":
                self.world.delete(id)
            else:
                self.world.change(id, disruption=Why("Gone", ""), node_lost=how == "node")

    @rule(number=PICK)
    def collect(self, number):
        for id in self.pick(number, lambda w: w.deleting and not w.running):
            del self.world.workers[id]

    @rule(
        edit=st.sampled_from(
            [{"suspend": True}, {"suspend": False}, *({"workers": n} for n in (1, 2, 4))]
        )
    )
    def edit(self, edit):
        self.world.edit(**edit)

    @rule(seconds=st.sampled_from([1, 3, 45, 400]))
    def wait(self, seconds):
        self.world.now += timedelta(seconds=seconds)

    @precondition(lambda self: not self.world.job.spec.suspend)
    @rule()
    def calm_down(self):
        """Left in peace, a job that has not ended gets all its workers and runs."""
        world = self.world
        for _ in range(8):
            world.workers = {id: w for id, w in world.workers.items() if not w.deleting}
            self.start_all()
            world.settle(100)
            world.settle(3)
        self.cache = {}
        assert world.status.finished or world.status.state == "Running"

    @invariant()
    def one_live_pod_for_each_index(self):
        """But for one that has asked for another node than its predecessor's."""
        world = self.world
        asking = {(one.index, one.incarnation) for one in world.created if one.forbidden_nodes}
        live = [id for id in world.live() if not world.workers[id].node_lost]
        indices = [id[0] for id in live if id not in asking]
        assert len(indices) == len(set(indices))

    @invariant()
    def no_suspicion_keeps_a_worker_from_a_node(self):
        """Only a successor is ever forbidden one, and it becomes the worker once it has a place."""
        world = self.world
        asking = {(one.index, one.incarnation) for one in world.created if one.forbidden_nodes}
        for index, slot in enumerate(world.status.bookkeeping.slots):
            pod = world.workers.get((index, slot.incarnation))
            assert not (pod and pod.id in asking) or pod.node

    @invariant()
    def a_node_is_avoided_only_with_evidence(self):
        for one in self.world.status.avoided_nodes:
            assert one.name in self.reported or self.world.status.failures > 1

    @invariant()
    def attempts_never_overlap(self):
        def may_run(worker):
            given_up = worker.node_lost or (worker.deleting and worker.delete_by < self.world.now)
            return not (worker.exit or given_up)

        if self.world.job.spec.command:
            assert len({w.incarnation for w in self.world.workers.values() if may_run(w)}) <= 1

    @invariant()
    def a_finished_job_stays_finished(self):
        status = self.world.status
        now = status.state, status.failures, status.disruptions, len(self.world.created)
        assert self.final in (None, now)
        self.final = now if status.finished else None

    @invariant()
    def no_incident_counts_twice(self):
        status = self.world.status
        moves = self.world.moves
        assert status.failures <= len(self.crashed)
        assert status.disruptions <= len(self.disrupted) + moves
        assert status.failures + status.disruptions <= len(self.crashed | self.disrupted) + moves


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=600, stateful_step_count=40)
