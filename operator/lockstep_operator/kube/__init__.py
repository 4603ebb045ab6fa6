"""The Kubernetes driver.

`watches` keep a slim `cache` and put jobs on the `queue`. The `reconciler` asks the policy, stores
the status and then acts. All state is in the API server, so the process may die at any instant.
"""
