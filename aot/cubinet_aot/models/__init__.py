"""Writes the manifest for a model."""
