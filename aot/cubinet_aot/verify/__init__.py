"""Checks a bundle: its files, what it covers, and its results on a GPU."""
