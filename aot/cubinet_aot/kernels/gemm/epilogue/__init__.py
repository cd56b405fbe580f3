"""From accumulators to results, for every GEMM family."""
