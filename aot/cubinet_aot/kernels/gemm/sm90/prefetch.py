"""Fetches the start of a block's weights into L2 while the kernel before still runs.

Memory would otherwise idle between the two. L2 is coherent, so this is right even if that kernel writes the weights.
"""

import cutlass
from cutlass import Int32, cute

from cubinet_aot.families.units import LINE, elements_in
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.sm90.tiles import Tile


def prefetch_weights(
    gemm: Gemm, lines: int, threads: int, operands: Operands, tile: Tile, k: Int32, depth: Int32
) -> None:
    """About `lines` of B, within `depth` from `k`. The block's first `threads` take one line each at a time."""
    b = gemm.of_b(operands.left, operands.right)
    n_end = gemm.of_b(operands.extents.p, operands.extents.q)
    is_k_major = gemm.of_b(*gemm.k_major)
    m, n = gemm.oriented(tile.p, tile.q)
    width = elements_in(gemm.variant.operands["b"].dtype, LINE)
    run = max(1, lines // gemm.tile_n) if is_k_major else gemm.tile_n // width  # lines that are neighbours in memory
    is_first = tile.exists & (m == 0)  # of the tiles that share these weights
    for first in range(0, lines, threads):
        line = first + cute.arch.thread_idx()[0]
        outer, inner = line // run, line % run
        along_n, along_k = (outer, inner * width) if is_k_major else (inner * width, outer)
        is_inside = is_first & (along_n < cutlass.min(gemm.tile_n, n_end - n)) & (along_k < depth)
        row = n + along_n
        if gemm.gated:
            row = (row >> 1) + (along_n & 1) * (n_end >> 1)  # half from the gate, and half from up
        ptx.prefetch(b.at(tile.b_batch, row, k + along_k), "L2", when=is_inside)
