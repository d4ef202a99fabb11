"""Tests the Triton backend on a GPU if there is one, and otherwise in Triton's interpreter."""
