"""Times a bundle's artifacts on a GPU."""
