"""What must survive a fault, and how to copy, send and reshard it. Start at `registry`."""
