"""Benchmarks, run on a GPU host as `python -m benchmarks.NAME`."""
