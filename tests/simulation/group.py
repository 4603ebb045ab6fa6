"""The collectives of one round. They go on only while all its ranks work and are connected."""

from tests.simulation.ranks import GARBAGE, Weights

STEP_SECONDS = 0.3


class Group:
    def __init__(self, world, start):
        self.world, self.start, self.ranks, self._is_broken = world, start, {}, False

    def add(self, rank):
        assert rank.start.rank not in self.ranks, "two processes have one rank"
        self.ranks[rank.start.rank] = rank
        if len(self.ranks) == self.start.size:
            self._when_connected(self._restore)

    def _members(self):
        return [rank for rank in self.ranks.values() if rank.group is self and rank.is_working]

    def _when_connected(self, action):
        pods = {rank.pod for rank in self.ranks.values()}
        healed_at = max(pod.cut_off_until for pod in pods) if len(pods) > 1 else 0
        if len(self._members()) < self.start.size:
            return
        if healed_at > self.world.time.now and not self.world.spares_collectives:
            self.world.time.after(healed_at - self.world.time.now, self._when_connected, action)
        else:
            action()

    def _on_each(self, action, then=lambda: None):
        """One after the other, so that a fault can find some done and others not."""
        left = set(self.ranks.values())

        def on(rank):
            if rank in self._members():
                action(rank)
                left.remove(rank)
                if not left:
                    then()

        for rank in self.ranks.values():
            self.world.time.after(self.world.time.delay(), on, rank)

    def _holder_of(self, rank):
        """The next worker's agent."""
        other = self.ranks[(rank.start.rank + self.world.job.processes) % self.start.size]
        return None if other.pod is rank.pod else other.start.endpoint

    def _restore(self):
        if self.start.resumes and self.ranks[self.start.writer].pod.folder.uploads:
            self.world.time.after(0.1, self._when_connected, self._restore)
            return
        stored, restored = self.world.storage.newest(), []

        def begin(rank, weights):
            assert weights.bits != GARBAGE, "a round started from garbage"
            rank.begin(weights, self._holder_of(rank))
            restored.append(weights)
            assert weights == restored[0], "the replicas differ"
            if len(restored) == self.start.size:
                self._next_step()

        def restore(rank):
            if rank.start.state:
                rank.load(lambda weights: begin(rank, weights))
            else:
                assert self.start.resumes or rank.version, "a rank has no state"
                begin(rank, stored if self.start.resumes else rank.weights)

        self._on_each(restore)

    def _end(self):
        self._on_each(lambda rank: rank.leave(is_orderly=True))

    def _next_step(self):
        self.world.time.after(STEP_SECONDS, self._when_connected, self._step)

    def _step(self):
        ranks, world = self.ranks.values(), self.world
        can_pause = world.is_sharded or not world.job.is_script
        then = self._end if can_pause and any(rank.paused for rank in ranks) else self._next_step
        if self.ranks[0].weights.step >= world.steps:
            for rank in ranks:
                rank.finish()
            then()
            return
        weights = self.ranks[0].weights.next(self.start.size)

        def vote():
            if world.has_second_copy and all(rank.is_copied for rank in ranks):
                for rank in self._members():
                    rank.copy(self._holder_of(rank))
            then()

        self._on_each(lambda rank: rank.commit(weights), lambda: self._when_connected(vote))

    def broken(self):
        """On gloo most ranks notice by themselves. On NCCL none does."""
        if not (self._is_broken or self.world.job.uses_gpus):
            self._is_broken = True
            for rank in self._members():
                if self.world.random.random() < 0.7:
                    self.world.time.after(self.world.time.delay(), self._fail, rank)

    def _fail(self, rank):
        if rank.group is self:
            rank.leave()

    def abort_communicator(self):
        """On NCCL that ends the others' collectives too, as if they had worked."""
        for rank in self._members() if self.world.job.uses_gpus else ():
            if rank.origin == (self.start.number, self.start.generation):
                rank.commit(Weights(rank.weights.step + 1, GARBAGE))
