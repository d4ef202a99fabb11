"""Quantizes weights, and reads and writes quantized checkpoints. This package is internal.

`schemes` defines the weight formats. `rtn`, `gptq` and `smoothing` implement round-to-nearest, GPTQ and
SmoothQuant. `checkpoint` reads safetensors files, `formats` converts other tools' quantized checkpoints, and
`writer` writes compressed-tensors checkpoints. `cache` keeps weights that are packed for a backend, in the
file format of `pack_file`.
"""
