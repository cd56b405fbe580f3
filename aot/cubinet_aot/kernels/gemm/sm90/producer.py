"""The warps of a Hopper GEMM that fill its stages: one with tiles, and one with block scales."""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels.gemm.operands import Gemm, Sides
from cubinet_aot.kernels.gemm.sm90.block_scales import BlockScales
from cubinet_aot.kernels.gemm.sm90.pipeline import Fill, Pipeline, arrive_and_expect
from cubinet_aot.kernels.gemm.sm90.scheduler import KRange, TileScheduler, Work
from cubinet_aot.kernels.gemm.sm90.tiles import Tile
from cubinet_aot.kernels.gemm.sm90.tma import Loader, Source


class Producer:
    def __init__(
        self,
        gemm: Gemm,
        scheduler: TileScheduler,
        memory: SharedMemory,
        loaders: Sides[Loader],
        scales: BlockScales | None,
    ) -> None:
        self.oriented, self.tile_k = gemm.oriented, gemm.tile_k
        self.scheduler, self.memory, self.loaders, self.scales = scheduler, memory, loaders, scales

    def load_tiles(
        self, sources: Sides[Source], policies: Sides[Int64], smem: Int32, pipeline: Pipeline, work: Work
    ) -> None:
        filler = partial(self._tile_filler, sources, policies, smem, work)
        # Other blocks arrive on this one's empty barriers, so it must outlive their last release.
        self._run(filler, pipeline, work, drains=work.cluster.multicast_blocks > 1)

    def load_scales(self, smem: Int32, pipeline: Pipeline, work: Work) -> None:
        operands = work.operands
        assert self.scales and operands.scales
        filler = partial(self.scales.filler, operands.scales, operands.extents.k, smem + self.memory.scales)
        # A thread must outlive its own `cp.async` copies.
        self._run(filler, pipeline, work, drains=Boolean(True))

    @cute.jit
    def _run(
        self, filler: cutlass.Constexpr[Callable[[Tile], Fill]], pipeline: Pipeline, work: Work, drains: Boolean
    ) -> None:
        """Fill the stages for each of the block's tiles. With `drains`, stay until the consumers have read them all."""
        index, state = cute.arch.cluster_idx()[0], Int32(0)
        cursor, tile = self.scheduler.first(index, work)
        while tile.exists:
            state = self._fill_tile(filler(tile), self.scheduler.k_range(tile, work), pipeline, state)
            index += work.clusters
            cursor, tile = self.scheduler.find(cursor, index, work)
        if drains:
            for _ in cutlass.range(pipeline.stages, unroll=1):
                pipeline.producer_acquire(state)
                state = pipeline.next(state)

    @cute.jit
    def _fill_tile(self, fill: cutlass.Constexpr[Fill], k_range: KRange, pipeline: Pipeline, state: Int32) -> Int32:
        for k_tile in cutlass.range(k_range.first, k_range.first + k_range.length, unroll=1):
            # A multicast also overwrites the other block's stage, so the empty barrier counts its consumers too.
            pipeline.producer_acquire(state)
            fill(k_tile * self.tile_k, pipeline.stage(state), pipeline.full_barrier(state))
            state = pipeline.next(state)
        return state

    def _tile_filler(self, sources: Sides[Source], policies: Sides[Int64], smem: Int32, work: Work, tile: Tile) -> Fill:
        """Works out once for a tile all that its stages have in common."""
        cluster, extents, (left, right) = work.cluster, work.operands.extents, self.loaders
        rank, own = cute.arch.block_idx_in_cluster(), cluster.position()

        # Blocks that differ only along Q share the left tile, and those that differ only along P the right.
        # A mask is the pair's two bits, moved up to the first one's rank; or 0, if there is no pair.
        left_mask = ((cluster.q - 1) * (1 + (1 << cluster.p))) << (rank - own.q * cluster.p)
        right_mask = ((cluster.p - 1) * 0b11) << (rank - own.p)
        most = self.scheduler.max_cluster
        masks = Sides(left_mask if most.q > 1 else None, right_mask if most.p > 1 else None)

        # A gated B has twice the rows that `out` has columns.
        p_end = extents.p if left.gated else tile.p_end
        q_end = extents.q if right.gated else tile.q_end
        batches = self.oriented(tile.batch, tile.b_batch)
        parts = Sides(
            left.part(sources.left, batches.left, tile.p, p_end, cluster.q, own.q),
            right.part(sources.right, batches.right, tile.q, q_end, cluster.p, own.p),
        )
        sides = [*zip(self.loaders, self.memory.tiles, parts, masks, policies, strict=True)]

        def fill(k: Int32, stage: Int32, full_barrier: Int32) -> None:
            with cute.arch.elect_one():
                arrive_and_expect(full_barrier, parts.left.expected_bytes + parts.right.expected_bytes)
                for loader, offset, part, mask, policy in sides:
                    address = smem + offset + stage * loader.stage_bytes
                    loader.load(part, k, address, full_barrier, mask, policy)

        return fill
