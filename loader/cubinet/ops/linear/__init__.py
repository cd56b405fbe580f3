"""`linear`, and the layers that it shares with `gated_linear`."""
