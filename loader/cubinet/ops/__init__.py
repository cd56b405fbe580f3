"""A folder for each operation: its spec, its problem and its cost. Nothing here imports torch."""
