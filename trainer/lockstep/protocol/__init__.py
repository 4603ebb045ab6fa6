"""What ranks, agents and the leader say to each other, and how a snapshot travels.

All but `messages`, which is between agents, runs in a user's Python too. So it needs only the
standard library of Python 3.10.
"""
