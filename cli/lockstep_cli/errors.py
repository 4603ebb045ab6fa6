SUCCEEDED, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


class CommandError(Exception):
    """Shown without a traceback."""

    code = FAILED


class UsageError(CommandError):
    code = BAD_INPUT
