"""The checks of `lockstep doctor`. Each yields findings, and each problem has its cure."""
