"""Copy kernels."""
