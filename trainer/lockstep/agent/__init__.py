"""Process 1 of a worker, for recipes and scripts alike. It runs no user code and loads no torch.

Its decisions are state machines with an injected clock and no I/O: the `Worker`, the `Supervisor`
of its ranks, and on the worker that is given the roster, the `Leader`. `agent` connects those to
`processes`, to the `snapshot_cache`, to the `run_folder` and to the other agents.
"""
