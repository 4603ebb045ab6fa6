"""A recipe's training process: it builds the loop, and takes it through its rounds."""
