"""Describes a model from its config files, without torch: its layers, its cached state and its defaults.

`registry.open_model` is the entry point. It reads config.json through `config`, and calls the `describe`
function of one of the `families`, which builds a `decoder` spec from `layers`, `rope`, `mrope` and `state`.
The result is a `description.Model`. `common_keys`, `generation_keys` and `quantization` reject settings that
Daybreak does not implement, `generation` reads the sampling defaults, and `memory_estimate` checks that the
model fits the host.
"""
