"""Quantizes weights, and reads and writes quantized checkpoints. This package is internal.

`schemes` defines the weight formats. `rtn`, `gptq` and `smoothing` implement round-to-nearest, GPTQ and
SmoothQuant. `checkpoint` reads safetensors files, `formats` converts other tools' quantized checkpoints, and
`writer` writes compressed-tensors checkpoints. `cache` stores weights on disk after their conversion to a
backend's kernel layout ("packed" weights), in the file format of `pack_file`.
"""
