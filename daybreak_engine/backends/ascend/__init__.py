"""The back end for Ascend NPUs, on the operators of torch_npu."""
