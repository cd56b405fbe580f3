"""Loads code, asks the driver, and keeps plans. Nothing here imports torch."""
