"""Gives a set of strings the same order in every process, since recipes number classes by it."""

import os


def fix_hash_seed() -> bool:
    """For interpreters that are started from now on. Says whether this one lacks it."""
    if os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return False
    os.environ["PYTHONHASHSEED"] = "0"
    return True
