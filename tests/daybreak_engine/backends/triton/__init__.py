"""These run on a GPU where there is one, and otherwise in Triton's interpreter."""
