"""The two exceptions that are not failures of a process."""


class BadInput(Exception):
    """No retry can help. The job ends at once with this message and no traceback."""


class Interrupted(BaseException):
    """The round is over through no fault of this rank.

    Not an Exception, so that a recipe's `except Exception` does not swallow it.
    """
