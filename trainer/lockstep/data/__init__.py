"""Commands that make data for the built-in recipes."""
