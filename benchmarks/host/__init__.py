"""Measures what the server costs outside the model, which bounds the speed that any accelerator can deliver.

`overhead` gives the CPU time of a token and of a request. `simulated_card` gives the share of the time for
which the server keeps an accelerator busy. Both send their requests with `client`.
"""
