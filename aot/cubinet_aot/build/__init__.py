"""Compiles variants on workers, caches them, and publishes a bundle."""
