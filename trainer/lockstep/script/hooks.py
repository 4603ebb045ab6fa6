"""What every Python process of an InPlace job gets, with no line of the script changed."""

import contextlib
import functools
import importlib
import os
import socket
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any

from lockstep import notices
from lockstep.errors import BadInput, DeviceFault, InexactRecovery, is_from_peer
from lockstep.protocol.rank_messages import Raised
from lockstep.recovery.link import settings
from lockstep.reporting import client
from lockstep.script import auto_resume, entropy, folders, launchers, session, trackers, trial
from lockstep.script.imports import watcher
from lockstep.text import shortened

_STORE_SECONDS = 1
_REASONS = {
    BadInput: "BadInput",
    DeviceFault: "DeviceCheck",
    InexactRecovery: "InexactRecovery",
}
# The modules that define a Trainer, and the integration for each.
_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}

_error: BaseException | None = None
_rank_pid: int | None = None
_is_unprinted = False


@functools.cache
def install() -> None:
    if settings() is None:
        return
    session.catch_up()
    sys.meta_path.insert(0, watcher)
    launchers.install()
    client.send_to(_report)
    notices.send_to(_notice)
    sys.excepthook = _on_error
    # Before `atexit` and the wait for other threads, which may both take long.
    threading._register_atexit(_on_exit)  # type: ignore[attr-defined]
    watcher.after("torch", lambda _: session.connect())
    watcher.after("torch.optim.optimizer", _watch_updates)
    watcher.after("torch.distributed.distributed_c10d", _watch_groups)
    watcher.after("torch.distributed.rendezvous", _hasten_rendezvous)
    watcher.after("torch.nn.parallel.distributed", _watch_wrappers)
    trackers.install()
    for module, integration in _FRAMEWORKS.items():
        watcher.after(module, functools.partial(_watch_trainers, integration))


def begin_rank() -> None:
    global _rank_pid
    _rank_pid = os.getpid()
    session.connect()
    folders.note_start()
    if origin := trial.origin() or (settings() or {}).get("origin"):
        entropy.begin(origin, os.environ.get("RANK", ""))


def _report(step: Any, metrics: dict[str, Any]) -> None:
    if agent := session.connect():
        agent.report(step, metrics)


def _notice(text: str) -> None:
    if agent := session.connect():
        agent.link.notice(text)


def _watch_trainers(integration: str, module: Any) -> None:
    """The integration is imported on a Trainer's first use, since its framework is not yet."""
    init = module.Trainer.__init__

    @functools.wraps(init)
    def init_and_attach(trainer: Any, *arguments: Any, **options: Any) -> None:
        init(trainer, *arguments, **options)
        try:
            found = importlib.import_module(f"lockstep.integrations.{integration}")
            found.attach(trainer, module.Trainer)
        except Exception as error:  # a version that Lockstep does not know must still train
            auto_resume.decline(f"Lockstep cannot follow this version of {integration}: {error!r}")

    module.Trainer.__init__ = init_and_attach


def _watch_wrappers(module: Any) -> None:
    init = module.DistributedDataParallel.__init__

    @functools.wraps(init)
    def note_and_init(wrapper: Any, module: Any, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(Exception):  # it only saves time, and no script has asked for it
            wrappers = importlib.import_module("lockstep.script.wrappers")
            options = wrappers.before_wrapping(module, options)
        init(wrapper, module, *arguments, **options)

    module.DistributedDataParallel.__init__ = note_and_init


def _watch_updates(optimizer: Any) -> None:
    def note(*_: Any) -> None:
        entropy.end_of_setup()
        if agent := session.current():
            agent.note_update()

    optimizer.register_optimizer_step_post_hook(note)


def _watch_groups(c10d: Any) -> None:
    update = c10d._update_default_pg
    init = c10d.init_process_group

    def update_and_note(group: Any) -> None:
        update(group)
        if group is not None:
            session.Session.group_size = max(session.Session.group_size, group.size())
            session.connect()  # in a process that the script has forked

    @functools.wraps(init)
    def catch_up_and_init(*arguments: Any, **options: Any) -> Any:
        session.catch_up()
        return init(*arguments, **options)

    c10d._update_default_pg = update_and_note
    c10d.init_process_group = catch_up_and_init


def _hasten_rendezvous(rendezvous: Any) -> None:
    """A rank that calls before rank 0 listens would sleep for half a second or more."""
    create = rendezvous._create_c10d_store

    def create_when_listening(host: str, port: int, rank: int, *rest: Any, **options: Any) -> Any:
        until = time.monotonic() + _STORE_SECONDS
        while rank and time.monotonic() < until:
            try:
                socket.create_connection((host, port), _STORE_SECONDS).close()
                break
            except OSError:
                time.sleep(0.005)
        return create(host, port, rank, *rest, **options)

    rendezvous._create_c10d_store = create_when_listening


def _on_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    global _error, _is_unprinted
    frames = [frame.f_code.co_name for frame, _ in traceback.walk_tb(trace)]
    for _ in range(frames.index("_run_script") + 1 if "_run_script" in frames else 0):
        trace = trace.tb_next if trace else None
    _error = error.with_traceback(trace)
    if session.current() and is_from_peer(error):
        print("lockstep: a collective failed, as another rank is gone", file=sys.stderr)
    elif isinstance(error, tuple(_REASONS)):
        print(f"lockstep: {error}", file=sys.stderr)
    elif os.getpid() == _rank_pid and (agent := session.current()) and not agent.has_trained:
        _is_unprinted = True  # every rank is about to say the same, on every try
    else:
        sys.__excepthook__(kind, error, trace)


def _on_exit() -> None:
    if agent := session.current():
        agent.report_exit(None if _error is None else _describe(_error))


def _describe(error: BaseException) -> Raised:
    if explained := auto_resume.explain_uncaught(error):
        return explained
    for kind, reason in _REASONS.items():
        if isinstance(error, kind):
            return Raised(reason, str(error))
    text = "".join(traceback.format_exception(error))
    unprinted = shortened(text, 50_000, 50_000) if _is_unprinted else ""
    return Raised("Exception", shortened(text, 500, 1300), is_from_peer(error), unprinted)
