"""Loads a model's weights from a checkpoint into the layout that a backend computes with.

A model's layers declare their weights. `checkpoint` opens the files, `sources` reads the declared
tensors from them, and `packing` quantizes and packs those, through the weight cache. `loader` runs these
steps for one process, and `prepack` runs them ahead of time.
"""
