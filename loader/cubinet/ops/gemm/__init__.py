"""`gemm`, and the problem that every matrix product comes down to."""
