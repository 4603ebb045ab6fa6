"""The built-in recipes. `training/loading.py` lists them."""
