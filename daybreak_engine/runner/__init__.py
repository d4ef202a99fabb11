"""Executes the scheduler's steps on one device.

`model_runner` runs a step: `persistent_batch` keeps the requests' rows and builds the step's tensors,
`forward` runs this rank's layers, and `sampler` picks the tokens. `step_shapes` chooses the batch sizes to
profile and to capture as graphs. `vision_encoder` runs a model's vision encoder for the vision service.
"""
