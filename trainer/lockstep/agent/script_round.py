"""What a script's round has beyond a recipe's: meeting first, reports, and an end by exit code.

The waits are generators, which the supervisor resumes whenever anything has changed.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from lockstep.agent.hangs import JobProgress
from lockstep.agent.ports import Owner, Rendezvous, World
from lockstep.agent.rank import Rank
from lockstep.agent.timing import Clock
from lockstep.protocol.heartbeat import Activity
from lockstep.protocol.messages import Metrics, Round
from lockstep.protocol.rank_messages import Notice, Put
from lockstep.reporting.progress import progress_of
from lockstep_api.results import PATIENCE_SECONDS
from lockstep_api.status import MAX_METRICS, Progress

Result = TypeVar("Result")

_RESTARTED = (
    "warning: the script was started again from its top. It does not call lockstep.resume and has"
    " no protected Trainer, so it begins from its first step unless it loads its own checkpoint"
)
_NO_RESUME = "the script trains without lockstep.resume: call that, and run.commit after each step"
_UNSEEN = (
    "no PyTorch process has reported to Lockstep: if the command sets PYTHONPATH, have it add to"
    " the old value"
)
_UNSEEN_SECONDS = 120


def training_ranks(processes: Sequence[Rank]) -> list[Rank]:
    """Without helpers, such as a launcher or a data loader's process."""
    return [
        one
        for one in processes
        if one.process.heartbeat
        if (one.local_rank is not None and one.number is not None)
        or one.has_joined
        or one.beat.beats
        or one.reported.group_size
    ]


class ScriptRound:
    """One worker's part. Every round runs the script again from its top."""

    def __init__(self, owner: Owner, world: World, round: Round, index: int, clock: Clock) -> None:
        self._owner = owner
        self._world = world
        self._round = round
        self._index = index
        self._clock = clock
        self._values: dict[str, str] = {}
        self._before = owner.summary.report.progress
        self._progress: Progress | None = None
        self._may_start_over = index == 0 and round.number > 1 and owner.summary.metrics is None
        self._beats: int | None = None
        self._job_progress = JobProgress()
        self._began_at = clock()
        self.unprotected: str | None = None
        """Why a crash would cost the script its steps, once that is known."""
        self.finished: str | None = None
        """Set once it has succeeded here, to any reservation about that."""
        self.finished_at: float | None = None
        """From then on it waits for the other workers. Its last save may take any time before."""

    def _await(self, future: Future[Result]) -> Generator[None, None, Result]:
        future.add_done_callback(lambda _: self._owner.changed())
        while not future.done():
            yield
        return future.result()

    # Before the script starts.

    def receive(self, put: Put) -> None:
        if put.round == self._round.number:
            self._values[put.key] = put.value

    def _put(self, key: str, value: str) -> None:
        self._values[key] = value
        self._owner.hear(Put(self._round.number, key, value))

    def _get(self, key: str) -> Generator[None, None, str]:
        while key not in self._values:
            yield
        return self._values[key]

    def meet(self) -> Generator[None, None, Rendezvous]:
        yield from self._restore_files()
        if self._index == 0:
            self._put("port", str(self._world.processes.free_port()))
        if self._index == self._round.writer:
            self._put("origin", (yield from self._await(self._world.run_folder.find_origin())))
        port = yield from self._get("port")
        origin = yield from self._get("origin")
        self._world.run_folder.note_origin(origin)
        round = self._round
        auto_resume = round.may_auto_resume and self._owner.job.spec.get("autoResume", True)
        return Rendezvous(round.number, round.host, int(port), origin, auto_resume)

    def _restore_files(self) -> Iterator[None]:
        """If no worker holds a state, the script may load a checkpoint of its own.

        Every rank must then find the same one, so all send their files before any fetches.
        Otherwise a worker that keeps its rank has all that it had, and loses no time here.
        """
        if (results := self._world.results) is None:
            return
        if self._round.resumes:
            yield from self._await(results.share())
            knows_of_files = results.has_files or self._owner.ledger.has_files
            self._put(f"files-{self._index}", "some" * knows_of_files)
            for other in range(self._round.size):
                shared = yield from self._get(f"files-{other}")
                results.needs_pull |= bool(shared)
        if results.needs_pull:
            yield from self._await(results.pull())

    # While it runs.

    def note_reports(self, processes: Sequence[Rank]) -> None:
        ranks = training_ranks(processes)
        if self._index == 0 and (metrics := self._metrics(ranks)):
            self._progress = metrics.progress
            self._owner.hear(metrics)
            # The status has the newest step, but the history needs the one that its values are of.
            lowest = min(ranks, key=lambda one: one.number or 0)
            if (read := progress_of(lowest.reported.numbers)).step > metrics.first_step:
                self._world.run_folder.log_progress(read)
        if any(rank.beat.step_at for rank in ranks):
            self._check_group(processes)
        if any(one.beat.has_updated for one in processes):
            self._warn_of_starting_over(processes)

    def judge_protection(self, processes: Sequence[Rank], *, has_ended: bool = False) -> None:
        """A process that has not joined by its first step never will for that training."""
        said = next(filter(None, (one.reported.unprotected for one in processes)), None)
        has_joined = any(one.has_joined for one in processes)
        has_trained = any(one.beat.has_updated or one.beat.step_at for one in processes)
        is_late = (
            has_ended
            or self.finished is not None
            or self._clock() - self._began_at >= _UNSEEN_SECONDS
        )
        is_unseen = is_late and not any(one.process.heartbeat for one in processes)
        if said or has_joined:
            self.unprotected = said
        else:
            self.unprotected = _NO_RESUME if has_trained else _UNSEEN if is_unseen else None

    def _metrics(self, ranks: Sequence[Rank]) -> Metrics | None:
        """The lowest rank's values win."""
        reports = [one.reported for one in sorted(ranks, key=lambda one: -(one.number or 0))]
        if not (firsts := [one.first_step for one in reports if one.first_step is not None]):
            return None
        numbers = {name: value for one in reports for name, value in one.numbers.items()}
        progress = progress_of(numbers | {"step": max(rank.beat.step for rank in ranks)})
        if (before := self._before) and min(firsts):
            # Such as the last evaluation, which a script that has resumed does not report again.
            known = {name: value for name, value in progress if value is not None}
            others = list((before.metrics | progress.metrics).items())[-MAX_METRICS:]
            progress = before.model_copy(update=known | {"metrics": dict(others)})
        if "eta_seconds" not in numbers:
            progress.eta_seconds = None
        is_training = any(one.beat.beats and one.beat.activity != Activity.IDLE for one in ranks)
        beats = sum(rank.beat.beats for rank in ranks) if is_training else None
        return Metrics(
            round=self._round.number, first_step=min(firsts), progress=progress, beats=beats
        )

    def job_progress(self) -> JobProgress:
        metrics = self._owner.summary.metrics
        if metrics and metrics.round == self._round.number:
            has_begun, beat_at = self._job_progress
            if metrics.beats != self._beats:
                self._beats = metrics.beats
                beat_at = None if metrics.beats is None else self._clock()
            has_begun |= metrics.progress.step > metrics.first_step
            self._job_progress = JobProgress(has_begun, beat_at)
        return self._job_progress

    def _warn_of_starting_over(self, processes: Sequence[Rank]) -> None:
        """Call it once the script would have called `resume`, if it ever does."""
        if self._may_start_over and not any(one.has_joined for one in processes):
            self._owner.hear(Notice(_RESTARTED))
        self._may_start_over = False

    def _check_group(self, processes: Sequence[Rank]) -> str | None:
        """Notices a job that is not one job. Call it once the script has stepped, or ended."""
        sizes = [size for one in processes if (size := one.reported.group_size) is not None]
        total = self._round.size * self._owner.job.processes
        if not sizes or max(*sizes, 1) >= total:
            return None
        problem = f"the job's {total} ranks never formed one process group, so they do not"
        problem += " train one model"
        self._owner.hear(
            Notice(
                f"warning: {problem}: call init_process_group; with Lightning set strategy='ddp',"
                " devices and num_nodes; with the Hugging Face Trainer on CPUs set use_cpu=True"
            )
        )
        return problem

    def wait_for_all(self, name: str) -> Iterator[None]:
        """Until every worker has got to the point of that name."""
        self._put(f"{name}-{self._index}", "")
        for other in range(self._round.size):
            yield from self._get(f"{name}-{other}")

    # After it has ended.

    def finish(self, processes: Sequence[Rank]) -> Iterator[None]:
        """The worker stays in the round, which another worker's failure may yet start again."""
        self._warn_of_starting_over(processes)
        self.judge_protection(processes, has_ended=True)
        remarks = [self._check_group(processes)]
        if trouble := (yield from self._await(self._world.run_folder.finish(self._progress))):
            remarks.append(f"the last checkpoint is not saved: {trouble}")
        if results := self._world.results:
            yield from self._await(results.push(PATIENCE_SECONDS))
        self.finished = "; ".join(filter(None, remarks))
        self.finished_at = self._clock()
        self._owner.changed()

    def clean_up(self, *, is_planned: bool) -> Iterator[None]:
        yield from self._await(self._world.processes.kill_strays())
        # This pod may be leaving, and the next round waits for this one's end.
        if is_planned and (results := self._world.results):
            yield from self._await(results.push(0))
