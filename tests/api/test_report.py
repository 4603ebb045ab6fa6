"""Workers run users' code, so nothing that one says is trusted to be small, prompt or harmless."""

import asyncio
import itertools
import json

import pytest

from lockstep_api.ledger import Failure
from lockstep_api.project import decode_pins, encode_pins
from lockstep_api.report import Report
from lockstep_api.status import Progress
from lockstep_operator import polling
from tests.policy.world import TRAIN, running


@pytest.mark.parametrize(
    "fields",
    [
        {"jobUid": "another"},
        {"progress": {"step": -1}},
        {"progress": {"step": 10**30}},
        {"progress": {"metrics": {str(number): 0 for number in range(65)}}},
        {"padding": "x" * 70_000},
    ],
)
def test_a_report_out_of_bounds_is_ignored(fields):
    assert Report.parse(json.dumps({"jobUid": "uid"} | fields), "uid") is None


def test_text_is_cut_and_disarmed_and_newer_fields_are_ignored():
    text = json.dumps({"jobUid": "uid", "message": "x" * 9000 + "\x1b[2J\x07end", "novelty": 1})
    message = Report.parse(text, "uid").message
    assert len(message) == 2000 and message.endswith("?[2J?end")


def test_the_largest_report_still_fits_a_termination_message():
    text, metrics = '\n"é' * 2000 + "the end", {"é" * 60 + str(n): 1 / 3 for n in range(64)}
    failure = Failure(worker=0, reason="Exception", message=text)
    report = Report(
        job_uid="uid",
        message=text,
        last_failure=failure,
        notices=[text] * 8,
        progress=Progress(step=3, metrics=metrics),
    )
    message = report.termination_message()
    kept = Report.parse(message, "uid")
    assert len(message.encode()) <= 4096
    assert kept.progress.step == 3 and kept.last_failure.message.endswith("the end")


@pytest.mark.parametrize(
    ("answer", "hangs_up", "expected"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nbody", True, b"body"),
        (b"HTTP/1.0 302 Found\r\nLocation: /\r\n\r\n", True, None),
        (b"HTTP/1.0 200 OK\r\n\r\n" + bytes(100_000), True, None),
        (b"HTTP/1.0 200 OK\r\n\r\nand then nothing", False, None),
    ],
    ids=["plain", "redirect", "endless", "slow"],
)
def test_a_poll_is_bounded(answer, hangs_up, expected):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        if not hangs_up:
            await reader.read()
        writer.close()

    async def ask():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            return await polling.get(server.sockets[0].getsockname(), "/report")

    assert asyncio.run(ask()) == expected


@pytest.mark.parametrize(
    ("misses", "warm", "is_cut_off"),
    [(1, True, False), (2, True, False), (99, True, True), (99, False, False)],
)
def test_a_leader_is_given_up_only_once_warm_and_after_several_misses(misses, warm, is_cut_off):
    world, calls = running(workers=2, **TRAIN), itertools.count(1)

    def worker(answers):
        async def serve(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            if answers():
                report = Report(job_uid="uid", unreachable=[leader])
                writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + report.to_json().encode())
            writer.close()

        return asyncio.start_server(serve, "127.0.0.1", 0)

    async def poll():
        async with (
            await worker(lambda: next(calls) > misses) as first,
            await worker(lambda: True) as second,
        ):
            for id, server in ((leader, first), (witness, second)):
                world.change(id, http=server.sockets[0].getsockname())
            return await polling.poll(world.job, world.workers.values())

    leader, witness = world.live()
    world.change(leader, warm=warm)
    assert asyncio.run(poll()).cut_off == ({leader} if is_cut_off else set())


def long_report():
    failure = Failure(worker=0, reason="Exception", message="x" * 1900)
    progress = Progress(step=12345, loss=0.125, metrics={f"metric {n}": n for n in range(40)})
    return Report(
        job_uid="uid", phase="Failed", message="y" * 500, progress=progress, last_failure=failure
    )


@pytest.mark.parametrize("room", [4096, 1200, 700])
def test_a_report_fits_its_containers_share(room):
    text = long_report().termination_message(room)
    assert len(text) <= room and Report.parse(text, "uid").last_failure.reason == "Exception"


def test_a_report_that_is_cut_anywhere_keeps_its_verdict_and_has_no_wrong_number():
    text = long_report().termination_message()
    for length in range(text.index('"reason"'), len(text)):
        report = Report.parse_termination(text[:length], "uid")
        assert report.phase == "Failed"
        assert report.progress is None or report.progress.step in (0, 12345)
    assert Report.parse_termination(text[:200], "other") is None
    assert decode_pins(encode_pins([f"package-{n}=={n}" for n in range(99)])[:205]) is None
