"""The `hopper` family: TMA and WGMMA."""
