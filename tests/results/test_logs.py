"""What is kept of a worker's output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.results import bounded_log
from lockstep.results.bounded_log import BoundedLog


def store(log, files):
    for number, content in log.changes().items():
        if content is None:
            del files[number]
        else:
            files[number] = content
        log.note_stored(number, content)
    return files


def lines_of(files):
    text = b"".join(files[number] for number in sorted(files)).decode()
    return [row.partition(" ")[2] for row in text.split("\n")[:-1]]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"one\ntwo", ["one", "two"]),
        (b"windows\r\n", ["windows"]),
        (b"\r 1%\r 50%\r100%\ndone\n", ["100%", "done"]),
        (b" 1%\r 50%\r", [" 50%"]),
        (b"\rinner 1%\x1b[A\n\rinner 2%\x1b[A\nafter\n", ["after"]),
        ("é€\n".encode() + b"\xff\n", ["é€", "\ufffd"]),
        (b"x" * 40_000 + b"\n", ["x" * bounded_log.MAX_LINE]),
    ],
    ids=["unfinished", "crlf", "bar", "unfinished bar", "inner bar", "bytes", "long"],
)
@given(size=st.integers(1, 9))
def test_lines_are_the_same_however_they_arrive(data, expected, size):
    log = BoundedLog()
    size *= max(len(data) // 100, 1)
    for start in range(0, len(data), size):
        log.add(data[start : start + size])
    assert lines_of(store(log, {})) == expected


@pytest.mark.parametrize("stored_every", [1, 77, 10**6])
def test_a_long_log_keeps_its_start_and_its_end_within_the_limit(stored_every):
    log, files = BoundedLog(), {}
    for number in range(1200):
        log.add(f"{number} {'x' * 10_000}\n".encode())
        if number % stored_every == 0:
            store(log, files)
    words = [line.split()[0] for line in lines_of(store(log, files))]
    cut = words.index("[lockstep:")
    assert words[:cut] == list(map(str, range(cut))) and cut > 100
    assert words[cut + 1 :] == list(map(str, range(1200)))[cut + 1 - len(words) :]
    assert 4.5 * 2**20 < sum(map(len, files.values())) < 5.4 * 2**20
