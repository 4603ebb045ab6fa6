"""What runs inside a user's script under `restartStrategy: InPlace`.

The image may have any Python from 3.10 and no Lockstep, so this imports nothing but the standard
library and the script's own torch. `main` starts the script, `hooks` and `session` tell the agent
how it is doing, and `state` gives each training to `Recovery`. `loop` and `epochs` follow it
through its steps and its data, and `restart` and `reentry` bring a restarted one back there.
"""
