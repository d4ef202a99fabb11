"""Implements `daybreak inspect`, which says whether a model can be served, without reading its weights.

`inspection` runs the checks and `report` prints the result. `structure` summarizes the model's shape trace,
`tensors` compares the checkpoint's headers with the declared weights, and `nearest` finds the most similar
family for a config that no family accepts.
"""
