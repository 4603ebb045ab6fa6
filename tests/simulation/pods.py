"""A pod: a real `Worker`, connected to the simulation as `lockstep.agent.agent` connects it."""

from lockstep.agent.ports import World
from lockstep.agent.timing import HEARTBEAT_SECONDS
from lockstep.agent.worker import State, Worker
from lockstep.protocol.rank_messages import Put
from tests.simulation.network import End, Pipe
from tests.simulation.services import Cache, Memory, Processes, RunFolder


class Pod:
    def __init__(self, world, id):
        self.world, self.time, self.id = world, world.time, id
        self.is_alive, self.is_leaving, self.cut_off_until = True, False, 0
        self.processes, self.cache, self.folder = Processes(self), Cache(self), RunFolder(self)
        parts = World(self.processes, self.cache, self.folder, Memory())
        self.worker = Worker(world.job, id, parts, self.time, self._changed)
        self.ends, self._calls, self._leader, self._due = [], {}, None, set()
        self.rosters = Pipe(self.time)
        self.time.after(0, self._beat)

    @property
    def is_reachable(self):
        return self.is_alive and self.cut_off_until <= self.time.now

    def _soon(self, action):
        def run():
            self._due.remove(action)
            if self.is_alive:
                action()

        if action not in self._due:
            self._due.add(action)
            self.time.after(0.0005, run)

    def _changed(self):
        self._soon(self._heartbeat)

    def _heartbeat(self, *, routine=False):
        self.worker.heartbeat(routine=routine)
        if self.worker.state is State.DONE:
            if self._leader:
                self._tell_all([self._leader.summary])
            self.world.operator.read_exit(self)
            with self.world.losing_nothing(self):
                self.die(closing=True)

    def _beat(self):
        if self.is_alive:
            self.worker.supervisor.tick()
            self._decide()
            self._heartbeat(routine=True)
            self.time.after(HEARTBEAT_SECONDS, self._beat)

    def die(self, *, closing):
        """Without `closing` it is a node that loses power: nobody is told."""
        self.is_alive = False
        for rank in self.processes.alive:
            rank.end(137)
        for end in self.ends:
            end.close() if closing else setattr(end, "is_open", False)

    # As a follower.

    def accept(self):
        self.ends.append(End(self.time, self, self._from_leader, self.worker.disconnected))
        return self.ends[-1]

    def _from_leader(self, end, message):
        if not self.worker.receive(message, end):
            end.close()
        elif self._leader and not self.worker.leader:
            self._leader, calls, self._calls = None, self._calls, {}
            for call in filter(None, calls.values()):
                call.close()

    # As the leader.

    def take_roster(self, roster):
        if not self.is_alive:
            return
        self.worker.take_roster(roster)
        if leader := self.worker.leader:
            self._leader, members = leader, [member.id for member in leader.roster.members]
            for gone in sorted(self._calls.keys() - set(members)):
                if call := self._calls.pop(gone):
                    call.close()
            for id in members:
                if id not in self._calls:
                    self._calls[id] = None
                    self._dial(leader, id)
            self._soon(self._decide)

    def _is_wanted(self, leader, id):
        return self.is_alive and leader is self._leader and id in self._calls

    def _dial(self, leader, id):
        if not self._is_wanted(leader, id):
            return
        pod = self.world.pods[id]
        if pod is not self and not (pod.is_reachable and self.is_reachable):
            self.time.after(0.3 if self.is_reachable else 2, self._lost, leader, id)
            return

        def receive(_, status):
            if isinstance(status, Put):
                self._tell_all([status])
            elif leader.receive(id, status):
                self._soon(self._decide)

        end = self._calls[id] = End(self.time, self, receive, lambda _: self._lost(leader, id))
        end.peer = pod.accept()
        end.peer.peer = end
        self.ends.append(end)
        for message in leader.greeting(id):
            end.send(message)

    def _lost(self, leader, id):
        if self._is_wanted(leader, id):
            self._calls[id] = None
            leader.lost(id)
            self._soon(self._decide)
            self.time.after(0.1, self._dial, leader, id)

    def _decide(self):
        if self._leader:
            news = self._leader.decide()
            decision = self._leader.decision
            if news.orders and decision.round:
                self.world.check_order(self._leader, decision)
            for id, order in news.orders.items():
                if call := self._calls.get(id):
                    call.send(order)
            self._tell_all([news.summary] if news.summary else [])

    def _tell_all(self, messages):
        for call in filter(None, self._calls.values()):
            for message in messages:
                call.send(message)
