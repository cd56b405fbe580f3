"""Chooses an artifact for a problem on a device, as a pure function of the three."""
