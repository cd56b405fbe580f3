"""What every kernel uses."""
