"""The agents' real state machines, with simulated ranks, network, storage and operator.

A schedule is a seed. It picks a job and its faults: crashes, hangs, delays, partitions, evictions
and resizes. `world.simulate` runs one, and raises if a promise is broken.
"""
