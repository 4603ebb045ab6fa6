"""The exceptions that cross Lockstep's layers."""


class BadInput(Exception):
    """No retry can help. The job ends at once with this message and no traceback."""


class Damaged(Exception):
    """The store answered, and what it holds is not what was written."""


class FaultyReplica(Exception):
    """This rank alone disagrees with the others. Its next process takes their state."""


class TransferFailed(OSError):
    """The agent at the other end has died, is out of reach, or no longer has the snapshot."""


class Interrupted(BaseException):
    """The round is over through no fault of this rank.

    Not an Exception, so that a recipe's `except Exception` does not swallow it.
    """


class InexactRecovery(Exception):
    """Going on from the restored state would change the result. The job ends with this message."""
