"""Runs a job as processes on this machine, with the policy and the agents of the cluster."""
