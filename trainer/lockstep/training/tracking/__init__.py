"""What a recipe changes besides the weights: it is restored, rolled back, or refused.

`side_effects` undoes a forward pass. `attributes`, `closures` and `trainable` are items of the
state for what no `state_dict` holds. `reach` and `values` find and copy such things.
"""
