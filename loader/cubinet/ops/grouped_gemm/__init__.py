"""`grouped_gemm`."""
