import pytest

from lockstep_client.pod_logs import in_utc


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [
        ("2030-01-01T05:00:00.123456789+05:30", "2029-12-31T23:30:00.123456789Z"),
        ("2029-12-31T19:00:00.5-05:00", "2030-01-01T00:00:00.500000000Z"),
        ("2030-01-01T00:00:00Z", "2030-01-01T00:00:00.000000000Z"),
        ("unable", None),
    ],
)
def test_stamps_of_any_time_zone_sort_as_text(stamp, expected):
    assert in_utc(stamp) == expected
