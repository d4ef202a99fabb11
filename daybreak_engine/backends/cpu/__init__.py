"""Implements the `cpu` backend, whose C++ kernels are batch-invariant.

A token's result depends neither on the other tokens in the batch nor on the number of threads.

`backend` turns each operator into a call of `_native`, the extension module. `packing` lays out the weights
for its matmuls, `arena` allocates the results, and `graphs` captures a step's calls for replay. `sampling`
converts the sampler's inputs, and runs the collectives that its kernels ask for.

The C++ is in native/. `operators.h` defines the operators' arguments and the kernels' terms, `calls.h` checks
the tensors, and `Machine` runs the code in kernels/, which is compiled once for each instruction set in isa/.
"""
