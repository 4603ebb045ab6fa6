"""`lockstep.report`: progress, metrics and hang detection for a script with its own loop.

The call only notes its arguments. A thread passes them to the worker's watcher, a small process
that serves them, and that still answers when the script is frozen.
"""
