"""Finds what training changes besides the weights, in a recipe or in a user's script.

`reach` finds the variables, `namespaces` reads and writes them, `stamps` tells whether one has
changed, and `values` copies it. `variables` saves how they differ from what was built. A script
changes anything at any time, so `changes` follows them from step to step, with `watch` to notice a
change, `objects` to copy it, and `restoring` to put it back. `source` and `frames` find the
variables of the running functions, and `ownership` says what is no part of training.
"""
