"""The builder and the `cubinet` command."""
