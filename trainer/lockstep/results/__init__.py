"""Keeps the files that a worker writes to its pod's own disk, so that they outlive the pod.

A script's working directory is copied to the run's folder, and back into a pod that replaces it.
A job with no storage has a results pod in place of that folder.
"""
