"""The warps of a Hopper GEMM that fill its stages: one with tiles, and one with block scales."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels.gemm import tma
from cubinet_aot.kernels.gemm.operands import Gemm
from cubinet_aot.kernels.gemm.sm90 import pipeline
from cubinet_aot.kernels.gemm.sm90.block_scales import BlockScales
from cubinet_aot.kernels.gemm.sm90.pipeline import Ring
from cubinet_aot.kernels.gemm.sm90.tiles import Tile
from cubinet_aot.kernels.gemm.sm90.work import Dealer, Work

Fill = Callable[[Int32, Int32, Int32], None]  # takes K, the stage and its barrier


class Producer:
    def __init__(
        self,
        gemm: Gemm,
        dealer: Dealer,
        memory: SharedMemory,
        loaders: tuple[tma.TileLoader, tma.TileLoader],
        scales: BlockScales | None,
    ) -> None:
        self.oriented, self.tile_k, self.dealer, self.memory = gemm.oriented, gemm.tile_k, dealer, memory
        self.loaders, self.scales = loaders, scales

    def load_tiles(self, maps: Any, policies: tuple[Int64, Int64], base: Int32, ring: Ring, work: Work) -> None:
        # Other blocks release stages here, so this one must outlive their last release.
        self._run(partial(self._tile_filler, maps, policies, base, work), ring, work, work.cluster.sharers > 1)

    def load_scales(self, base: Int32, ring: Ring, work: Work) -> None:
        assert self.scales
        filler = partial(self.scales.filler, work.operands.scales, work.operands.extents.k, base + self.memory.scales)
        self._run(filler, ring, work, Boolean(True))

    @cute.jit
    def _run(self, filler: cutlass.Constexpr[Callable[[Tile], Fill]], ring: Ring, work: Work, stays: Boolean) -> None:
        index, position = cute.arch.cluster_idx()[0], Int32(0)
        cursor, tile = self.dealer.first(index, work)
        while tile.exists:
            position = self._fill_tile(filler(tile), *self.dealer.k_range(tile, work), ring, position)
            index += work.clusters
            cursor, tile = self.dealer.find(cursor, index, work)
        if stays:
            for _ in cutlass.range(ring.stages, unroll=1):
                ring.wait_until_free(position)
                position = ring.next(position)

    @cute.jit
    def _fill_tile(
        self, fill: cutlass.Constexpr[Fill], first: Int32, count: Int32, ring: Ring, position: Int32
    ) -> Int32:
        for k_tile in cutlass.range(first, first + count, unroll=1):
            ring.wait_until_free(position)
            fill(k_tile * self.tile_k, ring.stage(position), ring.filled(position))
            position = ring.next(position)
        return position

    def _tile_filler(self, maps: Any, policies: tuple[Int64, Int64], base: Int32, work: Work, tile: Tile) -> Fill:
        cluster, extents, rank = work.cluster, work.operands.extents, cute.arch.block_idx_in_cluster()
        own, batches = cluster.position(), self.oriented(tile.batch, tile.group)
        # Blocks that differ only along Q share the left tile, and those that differ only along P the right.
        masks = (
            ((cluster.q - 1) * (1 + (1 << cluster.p))) << (rank - own.q * cluster.p),
            ((cluster.p - 1) * 3) << (rank - own.p),
        )
        starts, ends = (tile.p, tile.q), (tile.p_end, tile.q_end)
        parts = [
            loader.part(
                maps[side],
                batches[side],
                starts[side],
                (extents.p, extents.q)[side] if loader.gated else ends[side],
                cluster[1 - side],
                own[1 - side],
            )
            for side, loader in enumerate(self.loaders)
        ]

        def fill(k: Int32, stage: Int32, barrier: Int32) -> None:
            with cute.arch.elect_one():
                pipeline.expect_bytes(barrier, parts[0].bytes + parts[1].bytes)
                for side, loader in enumerate(self.loaders):
                    mask = masks[side] if self.dealer.max_cluster[1 - side] > 1 else None
                    address = base + self.memory.tiles[side] + stage * loader.bytes
                    loader.load(parts[side], k, address, barrier, mask, policies[side])

        return fill
