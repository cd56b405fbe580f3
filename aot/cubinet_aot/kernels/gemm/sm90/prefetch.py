"""Fetches the start of a block's weights into L2 while the kernel before still runs.

Memory would otherwise idle between the two. L2 is coherent, so this is right even if that kernel writes the weights.
"""

import cutlass
from cutlass import Int32, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.sm90.tiles import Tile
from cubinet_aot.kernels.gemm.tma import LINE


def prefetch_weights(
    gemm: Gemm, lines: int, threads: int, operands: Operands, tile: Tile, k: Int32, depth: Int32
) -> None:
    """About `lines` of B, within `depth` from `k`, by the first `threads`."""
    b, extents, tile_n = gemm.oriented(operands.left, operands.right)[1], operands.extents, gemm.design.tile[1]
    (m, n), n_end = gemm.oriented(tile.p, tile.q), gemm.oriented(extents.p, extents.q)[1]
    width = LINE // ITEMSIZE[gemm.left.dtype]
    is_k_major = gemm.oriented(gemm.left_k_major, gemm.right_k_major)[1]
    across = max(1, lines // tile_n) if is_k_major else tile_n // width
    is_first = tile.exists & (m == 0)  # of the tiles that share these weights
    for first in range(0, lines, threads):
        index = first + cute.arch.thread_idx()[0]
        outer, inner = index // across, index % across
        down, deep = (outer, inner * width) if is_k_major else (inner * width, outer)
        is_inside = is_first & (down < cutlass.min(tile_n, n_end - n)) & (deep < depth)
        row = ((n + down) >> 1) + (down & 1) * (n_end >> 1) if gemm.gated else n + down
        ptx.asm("@$1 prefetch.global.L2 [$0];", b.at(tile.group, row, k + deep), is_inside)
