"""Internal: quantization schemes, checkpoint files and the packed-weight cache."""
