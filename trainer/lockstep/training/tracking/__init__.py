"""What a recipe changes besides the weights: it is restored, rolled back, or refused.

All of it stands on `lockstep.tracking`. `attributes`, `closures` and `trainable` are items of the
state for what no `state_dict` holds. `side_effects` undoes a forward pass.
"""
