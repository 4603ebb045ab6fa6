"""One training process: it builds the recipe once, and then joins one round after another."""
