"""The `warp` family: `mma.sync`, from Ampere on."""
