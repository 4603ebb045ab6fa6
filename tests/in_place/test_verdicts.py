"""When a script's rank counts as hung."""

import pytest

from lockstep.launcher.messages import Status
from lockstep.launcher.verdicts import Pulse, hang

NOW, TIMEOUT = 1000.0, 60
TRAINING = Pulse(has_stepped=True, started_at=1, beat_at=NOW, has_begun=True)
SILENT = {"step": 7, "step_at": 900, "beat_at": 900, "beats": 7}


@pytest.mark.parametrize(
    ("status", "pulse", "others", "expected"),
    [
        (SILENT, {}, {}, "no progress for 100 s after step 7"),
        (SILENT | {"beat_at": 950}, {}, {}, None),
        (SILENT | {"beat_at": None}, {}, {}, None),  # training is over
        (SILENT | {"is_waiting": True}, {}, {}, None),
        (SILENT | {"is_waiting": True}, {}, {"unheard": 5}, "no progress for 100 s after step 7"),
        (SILENT | {"is_waiting": True}, {}, {"stopped": 10}, "stopped by a signal for 10 s"),
        # A rank that never reports goes by rank 0.
        ({}, {}, {}, None),
        ({}, {"beat_at": 900}, {}, "no progress for 100 s"),
        # The first start may take any time, and a restart ten minutes.
        ({}, {"has_stepped": False, "has_begun": False}, {}, None),
        ({}, {"has_begun": False, "started_at": 500}, {}, None),
        ({}, {"has_begun": False}, {}, "no step 999 s after its restart"),
    ],
)
def test_hangs(status, pulse, others, expected):
    facts = Status(**status), TRAINING._replace(**pulse), NOW
    others = {"unheard": 0, "stopped": 0} | others
    assert hang(*facts, TIMEOUT, **others) == expected
    assert hang(*facts, 0, **others) is None
