"""Native CPU kernels, whose results for a row never depend on the other rows or on the threads."""
