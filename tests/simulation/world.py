"""One schedule: a job, its faults, and the promises that must hold throughout."""

import contextlib
import logging
import random

from lockstep.protocol.heartbeat import Activity
from lockstep.storage.fences import Fence, is_followed
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger, Limits
from lockstep_api.roster import Member, Roster
from tests.simulation.group import Group
from tests.simulation.network import Time
from tests.simulation.pods import Pod
from tests.simulation.ranks import GARBAGE, Weights

FAULT_SECONDS, LIMIT_SECONDS = 10, 600
LIMITS = Limits(backoff_limit=1000, fatal_exit_codes=[], hang_timeout_seconds=20)


class Storage:
    """The run's folder, with the real rule for which checkpoints count."""

    def __init__(self):
        self.fences, self.checkpoints, self.writers, self.result = [], [], {}, None
        self.parts = set()

    def write_fence(self, pod, start, step):
        term = 1, start.generation, start.number
        assert self.writers.setdefault(term, pod) is pod, "two writers have one term"
        self.fences.append(Fence(term, step, "uid"))

    def newest(self):
        followed = (w for w, term in self.checkpoints if is_followed(term, w.step, self.fences))
        return max(followed, default=Weights())

    def write_result(self, rank):
        if is_newest := (1, rank.start.generation, rank.start.number) >= max(
            self.writers, default=()
        ):
            self.result = rank.weights
        return is_newest


class Operator:
    """Keeps the roster as `policy.membership` does, and hears of each change a little late."""

    def __init__(self, world, workers, min_workers):
        self.world, self.workers, self.min_workers = world, workers, min_workers
        self.members, self.current, self.outcome = [], {}, None
        self._quorum, self._incarnations, self._published = workers, 0, None
        self._generation, self._ledger, self._missed = 0, Ledger(), {}

    def read(self, report):
        self._ledger = self._ledger.merged(report.ledger)
        if report.phase in ("Succeeded", "Failed"):
            self.outcome = report

    def read_exit(self, pod):
        """As `policy.reports` does, it ignores a worker that it has given up on."""
        if pod in self.members or pod in self.current.values():
            self.read(pod.worker.report())

    def reconcile(self):
        world = self.world
        for pod in list(self.members):
            if pod.is_reachable:
                self._missed.pop(pod, None)
                self.read(pod.worker.report(by_operator=True))
            elif world.time.now - self._missed.setdefault(pod, world.time.now) > 6 * pod.is_alive:
                self.members.remove(pod)
                world.time.after(world.random.uniform(0, 20), lambda p=pod: p.die(closing=True))
        for index, pod in list(self.current.items()):
            if index >= self.workers or pod.is_leaving or not pod.is_alive or self._is_lost(pod):
                del self.current[index]
                world.evict(pod)
        for index in sorted(set(range(self.workers)) - self.current.keys()):
            self._incarnations += 1
            self.current[index] = world.add_pod((index, self._incarnations))
        self._publish()
        world.time.after(world.random.uniform(0.1, 1), self.reconcile)

    def _is_lost(self, pod):
        return pod in self._missed and pod not in self.members

    def _publish(self):
        def staying():
            return [pod for pod in self.members if pod in self.current.values()]

        is_short = len(staying()) < (self.min_workers or self._quorum)
        for pod in self.current.values():
            if pod not in self.members and (is_short or pod.worker.is_warm()):
                self.members.append(pod)
        self._quorum = self.min_workers or min(self.workers, max(self._quorum, len(staying())))
        members = [
            Member(worker=pod.id[0], incarnation=pod.id[1], address="host:1", **leaving)
            for pod in self.members
            for leaving in [{} if pod in staying() else {"leaving": True, "relieved": True}]
        ]
        if staying() and (members, self._quorum) != self._published:
            self._published, self._generation = (members, self._quorum), self._generation + 1
            roster = Roster(
                generation=self._generation,
                members=members,
                quorum=self._quorum,
                workers=self.workers,
                limits=LIMITS,
                ledger=self._ledger,
            )
            leader = staying()[0]
            leader.rosters.put(leader.take_roster, roster, not_before=leader.cut_off_until)


class World:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.time, self.storage, self.pods, self._groups = Time(draw), Storage(), {}, {}
        self.recovery = draw.choice(["live", "live", "inPlace", "handover", "checkpoint"])
        spec = {"gpusPerWorker": draw.choice([0, 1])}
        if draw.random() < 0.4:
            self.recovery = "handover"  # a script's only way
        else:
            spec["train"] = {"recovery": self.recovery}
        self.is_sharded = draw.random() < 0.4
        self.has_second_copy = self.is_sharded and self.recovery != "checkpoint"
        self.faults = []
        shape = {"processes": draw.choice([1, 1, 2]), "durable": draw.random() < 0.6}
        self.job = Assignment(name="job", namespace="default", uid="uid", spec=spec, **shape)
        self.operator = Operator(self, draw.randint(1, 4), draw.choice([None, None, 1]))
        self.steps, self._orders, self.destroyed = 25, set(), []
        self.spares_collectives = draw.random() < 0.3
        """A partition cuts only the agents off, as when an agent is stalled."""
        self.operator.reconcile()
        # In bursts, since the hard cases are faults within a recovery.
        for _ in range(draw.randint(1, 3)):
            at = draw.uniform(0, FAULT_SECONDS)
            for _ in range(draw.randint(1, 3)):
                self.time.after(at := at + draw.choice([0, 0.002, 0.1, 1, 5]), self._fault)

    def add_pod(self, id):
        return self.pods.setdefault(id, Pod(self, id))

    def group_of(self, start):
        return self._groups.setdefault((start.generation, start.number), Group(self, start))

    def can_transfer(self, *pods):
        is_connected = self.spares_collectives or all(pod.is_reachable for pod in pods)
        return all(pod.is_alive for pod in pods) and (is_connected or pods[0] is pods[1])

    def evict(self, pod):
        if not pod.is_leaving:
            heard_in = max(pod.cut_off_until - self.time.now, self.time.delay())
            self.time.after(heard_in, pod.worker.leave)
            self.time.after(120, lambda: pod.die(closing=True))
        pod.is_leaving = True

    def _fault(self):
        draw, alive = self.random, [pod for pod in self.pods.values() if pod.is_alive]
        if not alive:
            return
        pod = draw.choice(alive)
        rank = draw.choice(pod.processes.alive or [None])
        kinds = ["kill", "kill", "raise", "stuck", "hang", "pod", "cut", "evict", "scale"]
        self.faults.append(draw.choice(kinds))
        self.destroyed.append((self.time.now, self._furthest(self.pods.values())))
        match self.faults[-1]:
            case "kill" if rank:
                rank.end(137)
            case "raise" if rank:
                rank.raise_error()
            case "stuck" if rank and rank.is_working:
                rank.is_stuck, rank.cannot_hand_over = True, draw.random() < 0.2
            case "hang" if rank and rank.is_working and rank.heartbeat.step:
                rank.beat(Activity.WORKING)
                rank.hangs, rank.cannot_hand_over = True, draw.random() < 0.2
            case "pod":
                pod.die(closing=draw.random() < 0.5)
            case "cut":
                pod.cut_off_until = self.time.now + draw.choice([1, 4, 5.5, 6.5, 30])
            case "evict":
                self.evict(pod)
            case "scale":
                self.operator.workers = draw.randint(1, 4)

    def _furthest(self, pods):
        """The step that these pods could go on from, by their processes or their snapshots."""
        pods, steps, parts = [pod for pod in pods if pod.is_alive], [0], {}
        for pod in pods:
            usable = (one for one in pod.processes.alive if one.origin and not one.cannot_hand_over)
            steps += [] if self.is_sharded else [rank.weights.step for rank in usable]
            for one in pod.cache.held:
                parts.setdefault((one.version, one.shards), set()).add(one.shard)
        return max(steps + [v.step for (v, count), held in parts.items() if len(held) == count + 1])

    def check_order(self, leader, order):
        """A round starts from the furthest step that the leader could have reached."""
        round = order.round
        if (round.generation, round.number) in self._orders:
            return
        self._orders.add((round.generation, round.number))
        assert round.size <= leader.roster.workers, "too many ranks"
        members = [self.pods[member.id] for member in leader.roster.members]
        if any(p.worker.supervisor.status().round_generation > round.generation for p in members):
            return  # they have a later leader, and take no order from this one
        if round.resumes:
            reached, step = self._furthest(members), self.storage.newest().step
        else:
            reached = self._furthest(pod for pod in members if pod.id in leader._statuses)
            step = (round.state or leader._statuses[order.members[0].worker].member).version.step
        # A second copy may arrive, or be written, after its agent has last listed its own.
        assert step >= reached - self.is_sharded, f"went on from {step}, with step {reached} alive"

    @contextlib.contextmanager
    def losing_nothing(self, pod):
        """Lockstep itself ends no process, and drops no snapshot, whose step is nowhere else."""
        # No leader waits for the shards of a leaver that is cut off, if it has an earlier step's.
        # That is no reason to release another leaver.
        members = self.operator.members
        counted = [one for one in members if one.is_reachable or not one.is_leaving]
        before = self._furthest(members if pod.is_leaving else counted)
        yield
        # A leaver that hears from neither leader nor operator cannot know that it is needed.
        is_abandoned = pod not in self.operator.members or (pod.is_leaving and pod.cut_off_until)
        if self.recovery == "checkpoint" or self.storage.result or is_abandoned:
            return
        left = max(self._furthest(self.pods.values()), self.storage.newest().step)
        if pod.is_leaving:  # the last other copy may have died while its release was on its way
            recent = (step for at, step in self.destroyed if self.time.now - at < 3)
            left = max(left, *recent, 0)
        assert left >= before - self.is_sharded, f"lost step {before}, and has {left}"


def simulate(seed):
    logging.disable(logging.ERROR)
    try:
        world = World(seed)
        world.time.run_until(lambda: world.operator.outcome, LIMIT_SECONDS)
    finally:
        logging.disable(logging.NOTSET)
    outcome, result = world.operator.outcome, world.storage.result
    reports = {pod.id: pod.worker.report().message for pod in world.pods.values() if pod.is_alive}
    assert outcome and outcome.phase == "Succeeded", f"it did not end: {reports}"
    assert result and result.step == world.steps and result.bits != GARBAGE, "a wrong result"
    if set(world.faults) <= {"evict", "scale"} and not world.job.is_script:
        assert not outcome.ledger.steps_lost, "a planned change has lost steps"
    return world
