"""`scaled_gemm`."""
