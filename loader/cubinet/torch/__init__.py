"""The adapter to torch: binding tensors, graph operators, the reference and `accelerate`."""
