import io
from unittest import mock

import pytest

from lockstep_api.ledger import Failure
from lockstep_api.status import Status
from lockstep_cli.display import Display
from lockstep_operator.policy.model import Event


@pytest.mark.parametrize(("state", "times"), [("Running", 1), ("Succeeded", 1), ("Failed", 0)])
def test_a_failure_is_shown_even_if_its_news_comes_with_the_jobs_success(state, times):
    failure, stream = Failure(worker=0, rank=1, reason="Hang"), io.StringIO()
    status = Status(state=state, reason="Training", last_failure=failure)
    Display(stream, workers=1).update(status, [Event("WorkerFailed", failure.headline)], [])
    assert stream.getvalue().count("worker 0 (rank 1) failed: Hang") == times


def test_a_workers_output_is_labelled_disarmed_and_written_at_once():
    stream = mock.Mock(wraps=io.StringIO(), encoding="utf-8")
    Display(stream, workers=2).output(1, ["[bold]a\x1b[2J", "", "b" * 500] * 1000)
    ((written,),) = (call.args for call in stream.write.call_args_list)
    assert written == f"[worker 1] [bold]a?[2J\n[worker 1] \n[worker 1] {'b' * 500}\n" * 1000


def test_one_traceback_is_shown_once_whichever_ranks_samples_it_names():
    stream = io.StringIO()
    display = Display(stream, workers=1)
    for rank, error in ((0, "ValueError"), (1, "ValueError"), (1, "KeyError")):
        message = f"Traceback:\n  (in step 7, with samples {rank})\n{error}"
        failure = Failure(worker=0, rank=rank, reason="Exception", message=message)
        display.update(Status(state="Running", reason="Training", last_failure=failure), [], [])
    assert [stream.getvalue().count(error) for error in ("ValueError", "KeyError")] == [1, 1]
