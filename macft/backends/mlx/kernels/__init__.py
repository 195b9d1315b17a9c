"""The matmul and attention operations that the layers call."""
