"""The agent of a worker that runs a user's script. It stands in for torchrun, with no torch.

Rosters, rounds and the leader are `lockstep.agent`'s. To those, all of a worker's processes are one
member, since every round starts all of them again. Start at `supervisor`.
"""
