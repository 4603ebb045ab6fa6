"""Data sets for the built-in recipes."""
