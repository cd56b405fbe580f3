"""Makes a wheel of a bundle."""
