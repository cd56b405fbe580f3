"""Carries block scales through the pipeline: one for each row of A, and one for B, in every 128 of K.

They come by `cp.async`, an element at a time, so any strides will do and M needs no padding.
"""

import math
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.schema import SCALE_BLOCK
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.operands import Gemm, Scales
from cubinet_aot.kernels.gemm.sm90.tiles import Tile

_SHIFT = SCALE_BLOCK.bit_length() - 1


class BlockScales:
    """In a stage, each 128 of K has A's scales for the tile's rows, then B's for each segment of its columns."""

    def __init__(self, gemm: Gemm, stage_bytes: int) -> None:
        self.oriented, self.swap, (self.tile_m, tile_n, _) = gemm.oriented, gemm.design.swap, gemm.design.tile
        self.blocks, self.stage_bytes = gemm.tile_k // SCALE_BLOCK, stage_bytes
        self.block_bytes = stage_bytes // self.blocks
        self.segment = math.gcd(tile_n, SCALE_BLOCK)  # columns that share a scale, wherever the tile starts
        self.segments = tile_n // self.segment

    def filler(self, scales: Scales, depth: Int32, base: Int32, tile: Tile) -> Callable[[Int32, Int32, Int32], None]:
        """For a whole warp to load the tile's scales with. Past K they are zero."""
        lane = cute.arch.lane_idx()
        (m, n), (m_end, n_end) = self.oriented(tile.p, tile.q), self.oriented(tile.p_end, tile.q_end)
        rows, column = cutlass.min(m_end - m, self.tile_m) - lane, n + lane * self.segment
        first_a, first_b = scales.a.at(tile.batch, m + lane), scales.b.at(tile.group, None, column >> _SHIFT)
        copy = "@$3 cp.async.ca.shared.global [$0], [$1], 4, $2;"

        def fill(k: Int32, stage: Int32, barrier: Int32) -> None:
            for block in range(self.blocks):
                index, size = Int64((k >> _SHIFT) + block), ptx.select(depth - k > block * SCALE_BLOCK, 4, 0)
                target = base + stage * self.stage_bytes + block * self.block_bytes + lane * 4
                address = first_a + index * scales.a.q_stride
                for row in range(0, self.tile_m, 32):
                    ptx.asm(copy, target + row * 4, address, size, rows > row)
                    address += scales.a.p_stride * 32
                address = first_b + index * scales.b.p_stride
                ptx.asm(copy, target + self.tile_m * 4, address, size, (lane < self.segments) & (column < n_end))
            ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

        return fill

    def factors(self, stage: Int32, block: int, row: Int32, count: int) -> list[Any]:
        """For each of a thread's `count` values in the 16 rows from `row`."""
        lane, first = cute.arch.lane_idx(), stage + block * self.block_bytes
        if self.swap:
            of_a = [word for i in range(count // 4) for word in ptx.load(first + (lane & 3) * 8, 8, i * 32)]
            of_b = ptx.load(first + row // self.segment * 4, 4, self.tile_m * 4)
            pairs = [(i // 4 * 2 + i % 2, 0) for i in range(count)]
        else:
            of_a = [ptx.load(first + (row + (lane >> 2)) * 4, 4, offset)[0] for offset in (0, 32)]
            of_b = [ptx.load(first, 4, (self.tile_m + i) * 4)[0] for i in range(self.segments)]
            pairs = [(i // 2 % 2, i // 4 * 8 // self.segment) for i in range(count)]
        products = {(a, b): of_a[a].bitcast(Float32) * of_b[b].bitcast(Float32) for a, b in dict.fromkeys(pairs)}
        return [products[pair] for pair in pairs]
