"""What a training process does so that a fault costs it nothing. Start at `recovery.Recovery`.

The built-in loop, a user's loop and the integrations all hold that one object. It runs in a user's
Python, so it needs nothing but torch and the standard library of Python 3.10.
"""
