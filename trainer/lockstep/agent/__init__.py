"""Process 1 of a worker. It runs no user code and never loads torch.

Its decisions are three state machines with an injected clock and no I/O: a `RankSupervisor` for
each rank, the `Worker` that owns them, and on the worker that is given the roster, the `Leader`.
`agent`, `recipe_ranks` and `leader.connections` connect those to sockets and processes.
For a script, `lockstep.launcher` takes the place of `recipe_ranks` and the supervisors.
"""
