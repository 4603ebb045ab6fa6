SUCCEEDED, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class UsageError(Exception):
    """Shown without a traceback, and the exit status is 2."""
