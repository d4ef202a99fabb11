"""Implements the calibration behind `daybreak quantize`: SmoothQuant, clipping and GPTQ, on the CPU.

The model's own forward pass runs once over all the calibration text, one layer at a time, so every family
works without code of its own. The backends here do not load the matrices in advance. They read each one from
the checkpoint when an operator needs it, and quantize it then.

`run` drives the process. `texts` provides the tokens, and `budget` chooses each matrix's format from the
measurements of `sensitivity`. `layerwise` runs the model on the calibrating `backend`, which uses
`smoothing_pairs`. `progress` makes a run resumable, and `rtn` is the uncalibrated baseline. The algorithms
themselves are in the `quant` package.
"""
