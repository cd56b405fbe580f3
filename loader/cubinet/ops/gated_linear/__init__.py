"""`gated_linear`."""
