"""A simulated worker's processes, snapshots and run's folder: its supervisor's `World`."""

import dataclasses
from concurrent.futures import Future

from lockstep.protocol.messages import StorageStatus
from lockstep.protocol.snapshots import Endpoint
from tests.simulation.ranks import Rank


def done(value=None):
    (future := Future()).set_result(value)
    return future


class Processes:
    is_warm = True

    def __init__(self, pod):
        self._pod, self.count, self.started = pod, pod.world.job.processes, {}

    @property
    def alive(self):
        return [rank for rank in self.started.values() if rank.is_alive]

    def warm_up(self, index, workers):
        pass

    def start(self, local_rank, rendezvous):
        last = self.started.get(local_rank)
        assert not (last and last.is_alive), "a second process for one rank"
        self.started[local_rank] = Rank(self._pod, local_rank)
        return self.started[local_rank]

    def free_port(self):
        return 1

    def kill_strays(self):
        return done()


class Cache:
    def __init__(self, pod):
        self._pod, self._world = pod, pod.world
        self.endpoint, self.round, self.entries = Endpoint(token=pod.id), None, {}

    @property
    def held(self):
        return [snapshot for snapshot, _ in self.entries.values()]

    def add(self, snapshot, weights, **changes):
        own = dataclasses.replace(snapshot, endpoint=self.endpoint, **changes)
        self.entries[snapshot.id] = own, weights
        return own

    def drop(self, is_unwanted):
        if unwanted := [snapshot.id for snapshot in self.held if is_unwanted(snapshot)]:
            with self._world.losing_nothing(self._pod):
                for id in unwanted:
                    del self.entries[id]

    def _reaches(self, endpoint):
        other = self._world.pods[endpoint.token]
        return self._pod.is_alive and self._world.can_transfer(self._pod, other) and other.cache

    def read(self, snapshot):
        """From any agent. None if that fails."""
        source = self._reaches(snapshot.endpoint)
        held, weights = source.entries.get(snapshot.id, (None, None)) if source else (None, None)
        assert held is None or held.version == snapshot.version, "it was overwritten meanwhile"
        return weights

    def fetch(self, snapshot):
        if own := next(filter(snapshot.has_content_of, self.held), None):
            return done(own)

        def arrive():
            weights = self.read(snapshot)
            pull.set_result(weights and self.add(snapshot, weights))
            self._pod.worker.changed()

        pull = Future()
        self._world.time.after(self._world.time.delay(), arrive)
        return pull

    def replicate(self, id, endpoint, then):
        """The holder forgets the slot's last copy before it has the new one."""
        snapshot, weights = self.entries[id]

        def begin():
            holder = self._reaches(endpoint)
            if not (holder and holder.round == snapshot.version.origin):
                then(False)
                return
            holder.drop(lambda one: one.id == id)
            self._world.time.after(self._world.time.delay(), end)

        def end():
            if holder := self._reaches(endpoint):
                holder.add(snapshot, weights, is_primary=False)
            then(bool(holder))

        self._world.time.after(self._world.time.delay(), begin)


class Memory:
    peak_bytes, shortage = 0, None


class RunFolder:
    stored_frozen = ()

    def __init__(self, pod):
        self._pod, self._world = pod, pod.world
        self.status, self.uploads = None, 0

    def begin(self, start, step):
        self._world.storage.write_fence(self._pod, start, step)
        kept = self.status.saved_step if self.status and self.status.saved_step <= step else 0
        saved = step if start.resumes else kept
        self.status = StorageStatus(begun_step=saved, saved_step=saved)

    def save(self, snapshots, round, generation):
        for snapshot in snapshots:
            if entry := self._pod.cache.entries.get(snapshot.id):
                self.upload(*entry, (1, generation, round))

    def upload(self, snapshot, weights, term):
        self.status = self.status or StorageStatus()
        if snapshot.shard is None:
            self.status.begun_step = max(self.status.begun_step, weights.step)
        self.uploads += 1
        self._world.time.after(self._world.random.uniform(0, 1), self._end, snapshot, weights, term)

    def _end(self, snapshot, weights, term, patience=30):
        storage = self._world.storage
        if not self._pod.is_alive:
            return
        if snapshot.shard is not None:
            storage.parts.add((weights, term, snapshot.shard))
        elif all((weights, term, shard) in storage.parts for shard in range(snapshot.shards)):
            storage.checkpoints.append((weights, term))
            self.status.saved_step = max(self.status.saved_step, weights.step)
        elif patience:
            self._world.time.after(0.1, self._end, snapshot, weights, term, patience - 1)
            return
        else:
            self.status.begun_step = self.status.saved_step
        self.uploads -= 1

    def when_idle(self):
        def look():
            self._world.time.after(0.1, look) if self.uploads else idle.set_result(None)

        idle = Future()
        look()
        return idle

    def find_origin(self):
        (known := Future()).set_result("uid")
        return known

    def note_origin(self, origin):
        pass

    def finish(self, progress):
        return self.when_idle()

    def close(self, *, is_last_copy, has_failed):
        return self.when_idle()

    def enter_round(self, round, *, is_writer):
        pass

    def leave_round(self, *, is_planned):
        pass

    def log_progress(self, progress):
        pass
