"""What a recipe changes besides the weights: it is restored, rolled back, or refused.

`reach` finds the recipe's variables, `stamps` tells whether one has changed, and `values` copies
it. `attributes`, `closures` and `trainable` are items of the state for what no `state_dict` holds.
`side_effects` undoes a forward pass.
"""
