"""Process 1 of a `train` worker. It runs no user code and never loads torch.

Every agent looks after the ranks of its own pod (`slots`), and follows the leader (`agent`).
The one that is handed the roster also leads (`leader`): it decides the rounds and keeps the count.
"""
