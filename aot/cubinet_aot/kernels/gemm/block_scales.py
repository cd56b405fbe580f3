"""Carries block scales through the pipeline: one for each row of A, and one for B, in every 128 of K.

They come by `cp.async`, an element at a time, so any strides will do and M needs no padding.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from cubinet.schema import SCALE_BLOCK
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.gemm.operands import Gemm, Scales
from cubinet_aot.kernels.gemm.tiles import Tile

_SHIFT = SCALE_BLOCK.bit_length() - 1


class BlockScales:
    def __init__(self, gemm: Gemm, stage_bytes: int) -> None:
        self.oriented, self.swap, self.tile_m = gemm.oriented, gemm.design.swap, gemm.design.tile[0]
        self.blocks, self.stage_bytes = gemm.tile_k // SCALE_BLOCK, stage_bytes
        self.block_bytes = stage_bytes // self.blocks

    def load(self, scales: Scales, tile: Tile, k: Int32, depth: Int32, target: Int32, barrier: Int32) -> None:
        """By a whole warp. Scales past an edge are zero."""
        lane = cute.arch.lane_idx()
        (m, n), (m_end, n_end) = self.oriented(tile.p, tile.q), self.oriented(tile.p_end, tile.q_end)
        copy = "@$3 cp.async.ca.shared.global [$0], [$1], 4, $2;"
        for block in range(self.blocks):
            index, inside, first = (
                (k >> _SHIFT) + block,
                depth - k > block * SCALE_BLOCK,
                target + block * self.block_bytes,
            )
            for row in range(0, self.tile_m, 32):
                size = ptx.select(inside & (m + lane + row < m_end), 4, 0)
                address = scales.a.at(tile.batch, m + lane + row, index)
                ptx.asm(copy, first + (lane + row) * 4, address, size, lane + row < self.tile_m)
            size = ptx.select(inside & (n < n_end), 4, 0)
            ptx.asm(copy, first + self.tile_m * 4, scales.b.at(tile.group, index, n >> _SHIFT), size, lane == 0)
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

    def factors(self, stage: Int32, block: int, row: Int32, count: int) -> list[Any]:
        """For each of a thread's `count` values in the 16 rows from `row`."""
        lane, first = cute.arch.lane_idx(), stage + block * self.block_bytes
        weight = ptx.load(first, 4, self.tile_m * 4)[0].bitcast(Float32)
        if self.swap:
            words = [word for i in range(count // 4) for word in ptx.load(first + (lane & 3) * 8, 8, i * 32)]
            indices = [i // 4 * 2 + i % 2 for i in range(count)]
        else:
            words = [ptx.load(first + (row + (lane >> 2)) * 4, 4, offset)[0] for offset in (0, 32)]
            indices = [i // 2 % 2 for i in range(count)]
        products = [word.bitcast(Float32) * weight for word in words]
        return [products[i] for i in indices]
