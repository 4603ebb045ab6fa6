"""The entry point of a training process: it builds the loop, and gives it to `Recovery`."""
