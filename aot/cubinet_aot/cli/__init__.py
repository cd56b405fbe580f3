"""The `cubinet` command."""
