"""A decoder layer's small kernels, fused."""
