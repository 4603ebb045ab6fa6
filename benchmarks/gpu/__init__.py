"""`make bench-gpu`: throughput, peak memory and recovery on GPUs."""
