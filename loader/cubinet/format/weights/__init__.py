"""Weights in fewer than 16 bits: the formats, and how a matrix of them is laid out for the kernels."""
