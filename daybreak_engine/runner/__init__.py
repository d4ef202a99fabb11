"""Executes the scheduler's steps on one device.

`model_runner` runs a step: `input_buffers` describes the batch in tensors, `forward` runs this rank's layers,
and `sampler` picks the tokens. `ngram_proposer` proposes draft tokens for speculative decoding, and
`vision_encoder` runs a model's vision encoder for the vision service.
"""
