"""Which signals a rank obeys, and how it exits."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from typing import NoReturn

_STOP_SIGNALS = signal.SIGTERM, signal.SIGHUP
# For threads, and again for `atexit` handlers. After a failure the next process is waiting.
_EXIT_SECONDS, _EXIT_SECONDS_AFTER_FAILURE = 30, 3


def leave_stopping_to_the_agent() -> None:
    """A signal may reach every process of a pod, and the state must outlive it to be saved.

    A handler, and not SIG_IGN, so that the recipe's own children can still be terminated.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in _STOP_SIGNALS:
        signal.signal(number, _ignore)
    os.register_at_fork(after_in_child=_restore_signals)


def _ignore(*_: object) -> None:
    pass


def _restore_signals() -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def _join_threads() -> None:
    """The recipe's non-daemon threads and executors, which may be uploading results."""

    def join() -> None:
        for shut_down_executors in reversed(vars(threading)["_threading_atexits"]):
            shut_down_executors()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.main_thread():
                thread.join()

    joiner = threading.Thread(target=join, daemon=True)
    joiner.start()
    joiner.join(_EXIT_SECONDS)
    if joiner.is_alive():
        print(f"warning: ending threads that still run after {_EXIT_SECONDS} s", file=sys.stderr)


def exit_process(code: int) -> NoReturn:
    """As the interpreter would, but for its teardown, in which an aborted group can block."""
    seconds = _EXIT_SECONDS_AFTER_FAILURE if code else _EXIT_SECONDS
    try:
        if not code:
            _join_threads()
        threading.Timer(seconds, os._exit, [code]).start()
        atexit._run_exitfuncs()
        files = (
            one for one in gc.get_objects() if type(one) in (io.TextIOWrapper, io.BufferedWriter)
        )
        for file in (*files, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    finally:
        os._exit(code)
