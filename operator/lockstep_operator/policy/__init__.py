"""What should happen to a job, as a pure function of what can be seen of it.

`decide` does no I/O and remembers nothing. A driver must store the status it returns before
applying its actions, and must confirm that a worker is gone before leaving it out of the view.
"""
