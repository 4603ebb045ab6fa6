"""When a rank counts as hung, whether it runs a recipe or a script."""

import pytest

from lockstep.agent.hangs import JobProgress, hang, vitals_of
from lockstep.protocol.heartbeat import Activity, Heartbeat

NOW, TIMEOUT = 1000.0, 60
SILENT = {"activity": Activity.WORKING, "beat_at": 900, "beats": 7}
STARTING = {"activity": Activity.BUILDING, "beat_at": 1}
NO_PROGRESS = "no progress for 100 s after step 7"


@pytest.mark.parametrize(
    ("beat", "others", "expected"),
    [
        (SILENT, {}, NO_PROGRESS),
        (SILENT, {"step": 0}, None),
        (SILENT | {"beat_at": 941}, {}, None),
        (SILENT | {"activity": Activity.IDLE}, {}, None),  # training is over
        (SILENT | {"activity": Activity.WAITING_FOR_PEERS}, {}, None),
        (SILENT | {"activity": Activity.WAITING_FOR_STORAGE}, {}, None),
        (SILENT | {"copied_at": 941}, {}, None),  # its update waits for a large copy
        (SILENT | {"activity": Activity.WAITING_FOR_TRANSFER}, {}, None),
        (SILENT | {"seen_waiting_at": NOW}, {}, None),
        (SILENT | {"seen_waiting_at": NOW - 5}, {}, NO_PROGRESS),  # it holds the interpreter
        (SILENT | {"seen_waiting_at": NOW}, {"stopped": 10}, "stopped by a signal for 10 s"),
        (None, {"stopped": 10, "step": 0}, "stopped by a signal for 10 s"),
        (None, {}, None),  # a shell
        # A script's rank that never reports goes by rank 0.
        (STARTING, {"job": JobProgress(True, NOW)}, None),
        (STARTING, {"job": JobProgress(True, None)}, None),
        (STARTING, {"job": JobProgress(True, 900)}, NO_PROGRESS),
        # The first start may take any time, and a restart ten minutes.
        (STARTING, {"step": 0}, None),
        (STARTING | {"beat_at": 401}, {}, None),
        (STARTING, {}, "not ready to train 999 s after its restart"),
    ],
)
def test_hangs(beat, others, expected):
    facts = {"job": JobProgress(), "stopped": 0, "step": 7} | others
    vitals = vitals_of(beat and Heartbeat(**beat), facts["job"], NOW, facts["stopped"])
    assert hang(vitals, facts["step"], TIMEOUT) == expected
    assert hang(vitals, facts["step"], 0) is None
