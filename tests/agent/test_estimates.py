"""The ETA and the goodput of a job whose steps take a second each, through a recovery."""

import pytest

from lockstep.agent.estimates import Estimates
from lockstep.protocol.messages import Metrics
from lockstep_api.status import Progress


@pytest.mark.parametrize("is_same_writer", [True, False])
def test_the_eta_does_not_jump_and_the_goodput_counts_the_pause(is_same_writer):
    now = 0.0
    estimates = Estimates(lambda: now)

    def report(round, first_step, step, known=None, known_at=0.0):
        progress = Progress(step=step, total_steps=1000)
        metrics = Metrics(round=round, first_step=first_step, progress=progress)
        estimates.add_to(metrics, known, known_at)
        return metrics

    for step in range(101):
        now = float(step)
        before = report(1, 0, step)
    assert before.progress.eta_seconds == 900 and before.goodput > 0.98

    now += 40
    estimates = estimates if is_same_writer else Estimates(lambda: now)
    etas = [report(2, 100, 100, before, 100).progress.eta_seconds]
    now += 10  # the first step compiles
    for step in range(101, 151):
        after = report(2, 100, step, before, 100)
        etas.append(after.progress.eta_seconds)
        now += 1
    assert etas == pytest.approx(range(900, 849, -1), abs=2)
    assert after.goodput == pytest.approx(150 / 200, abs=0.02)
