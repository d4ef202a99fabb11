"""Holds one module for each model family, which turns its config.json into a `DecoderSpec`.

`llama` and `latent_config` also read the keys that several families share. The forward passes are in
`daybreak_engine.models`.
"""
