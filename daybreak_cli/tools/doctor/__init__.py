"""Implements `daybreak doctor`, which checks that this host can serve, without loading a model.

`run` calls the checks in `software`, `network` and `operators`, which print their results through `report`.
"""
