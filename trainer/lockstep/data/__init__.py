"""Only the home of the command `python -m lockstep.data.puzzle_maker`."""
