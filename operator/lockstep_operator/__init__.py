"""Runs TrainingJobs: one pure policy, driven on Kubernetes or as local processes."""
