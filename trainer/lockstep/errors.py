"""The exceptions that cross Lockstep's layers."""

import re

_PEER_ERROR = re.compile(r"gloo/transport|NCCL.*(remote process|aborted)|ncclRemoteError")


class BadInput(Exception):
    """No retry can help. The job ends at once with this message and no traceback."""


class Damaged(Exception):
    """The store answered, and what it holds is not what was written."""


class DeviceFault(Exception):
    """A device has failed its check. The same process may well run on another machine."""


class TransferFailed(OSError):
    """The agent at the other end has died, is out of reach, or no longer has the snapshot."""


class Interrupted(BaseException):
    """The round is over through no fault of this rank.

    Not an Exception, so that a recipe's `except Exception` does not swallow it.
    """


class NoRoom(OSError):
    """A copy of the state fits neither into the pod's memory nor onto its disk."""


class InexactRecovery(Exception):
    """Going on from the restored state would change the result. The job ends with this message."""


class CannotLoad(Exception):
    """This process cannot take the round's state. A new one may, from another snapshot."""


def is_from_peer(error: BaseException | None) -> bool:
    """Whether another rank's end has caused it. Of a library's errors only torch's count, since a
    tracker's connection can be reset by its peer too."""
    for _ in range(10):
        if error is None:
            break
        if isinstance(error, Interrupted | TransferFailed):
            return True
        is_store = type(error).__name__ in ("DistNetworkError", "DistStoreError")
        if is_store or (isinstance(error, RuntimeError) and _PEER_ERROR.search(str(error))):
            return True
        error = error.__cause__ or error.__context__
    return False
