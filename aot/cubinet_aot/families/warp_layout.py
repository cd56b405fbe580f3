"""How the warp-level GEMM spreads a tile over its warps. Planning and the kernel both use it."""

from cubinet.format.schema import Design

NARROWEST_ASYNC = 4  # bytes in a `cp.async`; narrower accesses go through registers


def warp_grid(design: Design) -> tuple[int, int]:
    """Warps along M and along N, so that each has a piece as square as can be."""
    m, n, _ = design.tile
    down = across = 1
    while down * across < design.warps:
        if m // down > n // across:
            down *= 2
        else:
            across *= 2
    return down, across
