"""The `operators` family: NVIDIA's Blackwell GEMMs."""
