"""`daybreak inspect`: whether a model will run, from its config and its tensors' headers."""
