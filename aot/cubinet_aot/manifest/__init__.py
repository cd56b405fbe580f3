"""Reads manifests and tuning files, and expands them to variants and workloads."""
