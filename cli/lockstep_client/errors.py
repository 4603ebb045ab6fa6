"""What the client raises. Each message is one that the command line prints as it is."""


class LockstepError(Exception):
    """The base of them all."""


class UsageError(LockstepError):
    """The input is wrong, and nothing has been done."""


class ApiError(LockstepError):
    """The API server has refused a request. Its `status` is HTTP's, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class WaitTimeout(LockstepError, TimeoutError):
    """The job has not ended in time, and goes on."""


class NothingThere(LockstepError):
    """The run's folder has no file of that name."""
