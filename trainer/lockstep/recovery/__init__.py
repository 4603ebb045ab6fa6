"""Brings a state through faults, for any training loop. Start at `recovery`."""
