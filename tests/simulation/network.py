"""Simulated time, and TCP connections that are slow, cut off, or closed."""

import heapq
import itertools

from lockstep_api.ledger import HEARTBEAT_TIMEOUT_SECONDS


class Time:
    def __init__(self, random):
        self.now, self.random, self._events, self._order = 1.0, random, [], itertools.count()

    def __call__(self):
        return self.now

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def delay(self):
        """Mostly a millisecond, and now and then much longer."""
        draw = self.random.random()
        return 0.001 if draw < 0.9 else (draw - 0.9) * (2 if draw < 0.995 else 12)

    def run_until(self, done, limit):
        while self._events and self.now < limit and not done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)


class Pipe:
    """Runs actions in the order in which they were sent, each after some delay."""

    def __init__(self, time):
        self._time, self._free_at = time, 0

    def put(self, action, *arguments, not_before=0):
        self._free_at = max(self._free_at, self._time.now + self._time.delay(), not_before) + 1e-6
        self._time.after(self._free_at - self._time.now, action, *arguments)


class End:
    """One end of a connection between two pods."""

    peer: "End"

    def __init__(self, time, pod, on_message, on_close):
        self._time, self.pod, self._on_message, self._on_close = time, pod, on_message, on_close
        self._pipe, self._heard_at, self.is_open = Pipe(time), time.now, True
        time.after(HEARTBEAT_TIMEOUT_SECONDS, self._check_silence)

    def _transmit(self, action, *arguments):
        pods = self.pod, self.peer.pod
        healed_at = 0 if pods[0] is pods[1] else max(pod.cut_off_until for pod in pods)
        self._pipe.put(action, *arguments, not_before=healed_at)

    def send(self, message):
        if self.is_open:
            self._transmit(self.peer._receive, message)

    def _receive(self, message):
        if self.is_open and self.pod.is_alive:
            self._heard_at = self._time.now
            self._on_message(self, message)

    def _check_silence(self):
        left = self._heard_at + HEARTBEAT_TIMEOUT_SECONDS - self._time.now
        if self.is_open and left > 1e-9:
            self._time.after(left, self._check_silence)
        else:
            self.close()

    def close(self):
        if self.is_open:
            self.is_open = False
            self._transmit(self.peer.close)
            if self.pod.is_alive:
                self._on_close(self)
