"""Implements `daybreak inspect`, which says whether a model can be served, without reading its weights.

`inspection` runs the checks and `report` prints the result. `structure` summarizes the model's parameters,
layers and operators. `tensors` compares the checkpoint's tensor names and shapes with those that the model
needs. For an unsupported model, `nearest` finds the most similar supported architecture (family).
"""
