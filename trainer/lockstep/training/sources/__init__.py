"""Where training samples come from, and how far it has read. Each source is an item of the state.

`orders` serves data sets with indices. `stream` serves the others, which `shards` splits and
`reader` reads.
"""
