"""The training loop and its parts. Start at `loop`, and then `step`."""
