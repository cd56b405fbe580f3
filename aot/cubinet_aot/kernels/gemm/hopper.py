"""The Hopper GEMM: persistent blocks in which one warp loads by TMA and the others run WGMMA.

In the cooperative schedule the consumer warpgroups share each tile. In ping-pong they take tiles in
turn, so that one's epilogue runs under the other's main loop.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cubinet.schema import Schedule, Variant
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.entry import ceil_div
from cubinet_aot.kernels.gemm import pipeline, tma
from cubinet_aot.kernels.gemm.epilogue import Epilogue
from cubinet_aot.kernels.gemm.fragment import Place
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.pipeline import Cluster, Ring
from cubinet_aot.kernels.gemm.scheduler import TileOrder
from cubinet_aot.kernels.gemm.split_k import add_across_cluster
from cubinet_aot.kernels.gemm.staging import Staging
from cubinet_aot.kernels.numeric import TYPES

_KEEP, _STREAM = 0x1000000000000000, 0x12F0000000000000  # L2 policies: evict normally, evict first


class Work(NamedTuple):
    """How the problem is dealt out to clusters."""

    order: TileOrder
    cluster: Cluster
    clusters: Int32
    k_tiles: Int32
    k_share: Int32  # K tiles for each block of a split, before the remainder is spread
    policies: tuple[Int64, Int64]
    stagger: Int32


class HopperGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        design = self.design
        self.pingpong = design.schedule == "pingpong"
        self.teams = 2 if self.pingpong else 1  # a team of warps works on one tile
        self.team_warps = design.warps // self.teams
        self.slabs = self.tile_p // (16 * self.team_warps)
        self.max_cluster = (*self.oriented(*design.cluster[:2]), design.cluster[2])
        self.multicasts = design.cluster[0] * design.cluster[1] > 1
        # Taking registers from the producer needs it to be a whole warpgroup.
        self.reallocates = design.warps > 4 and self.slabs * self.tile_q > 128
        self.threads = 32 * (design.warps + (4 if self.reallocates else 1))
        self.memory = SharedMemory(variant)
        self.shared_memory = self.memory.size
        self.epilogue = Epilogue(variant, self.slabs, self.tile_q, 16 * self.team_warps)
        self.staging = Staging(self.out.dtype, self.epilogue.columns, self.memory.staging_buffers)
        gated = self.oriented(False, self.gated)
        self.loaders = (
            tma.TileLoader(
                self.left.dtype, self.tile_p, self.tile_k, k_major=self.left_k_major, gated=gated[0]
            ),
            tma.TileLoader(
                self.right.dtype, self.tile_q, self.tile_k, k_major=self.right_k_major, gated=gated[1]
            ),
        )

    def _cluster(self, extents: tuple[Any, ...]) -> Cluster:
        """Makes constants of the extents that this design does not cluster."""
        pairs = zip(extents, self.max_cluster, strict=True)
        return Cluster(*(extent if most > 1 else Int32(1) for extent, most in pairs))

    @cute.jit
    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        extents = operands.extents
        cluster = self._cluster((*self.oriented(schedule.cluster_m, schedule.cluster_n), schedule.split))
        p_tiles = ceil_div(extents.p, self.tile_p * cluster.p)
        order = TileOrder.of(
            extents.batches, p_tiles, ceil_div(extents.q, self.tile_q * cluster.q), schedule.band
        )
        clusters, k_tiles = cutlass.min(schedule.clusters, order.count), ceil_div(extents.k, self.tile_k)
        if cluster.k > 1:
            clusters = order.count
        policies = self.oriented(Int64(_KEEP), _KEEP + Int64(schedule.stream_b) * (_STREAM - _KEEP))
        work = Work(order, cluster, clusters, k_tiles, k_tiles // cluster.k, policies, schedule.stagger)

        left = self.loaders[0].describe(operands.left, extents.batches, extents.p, extents.k, cluster.q)
        right = self.loaders[1].describe(operands.right, extents.batches, extents.q, extents.k, cluster.p)
        out = left
        if cutlass.const_expr(self.design.store == "tma"):
            out = self.staging.describe(operands.out, extents.batches, extents.out_p, extents.out_q)
        blocks = cluster.sharers * cluster.k
        self.kernel(left, right, out, operands, work).launch(
            grid=[blocks * clusters, 1, 1],
            block=[self.threads, 1, 1],
            cluster=[blocks, 1, 1],
            smem=self.memory.size,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        left: cutlass.GridConstant[tma.TensorMap],
        right: cutlass.GridConstant[tma.TensorMap],
        out: cutlass.GridConstant[tma.TensorMap],
        operands: Operands,
        work: Work,
    ) -> None:
        work = work._replace(cluster=self._cluster(work.cluster))
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
        ring = Ring(base + self.memory.ring_barriers, self.design.stages)
        sources, target = (tma.handle(left), tma.handle(right)), tma.handle(out)

        if warp == 0:
            if lane < self.design.stages:
                ring.init(lane, self.team_warps * work.cluster.sharers)
            if lane < self.design.warps:
                pipeline.init_barrier(base + self.memory.inbox_barriers + lane * 8, 1)
            cute.arch.mbarrier_init_fence()
        elif warp == 1:
            ptx.asm(
                "prefetch.tensormap [$0]; prefetch.tensormap [$1]; prefetch.tensormap [$2];", *sources, target
            )
        cute.arch.sync_threads()
        if work.cluster.sharers * work.cluster.k > 1:
            pipeline.sync_cluster()

        if warp >= self.design.warps:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_decrease(24)
            if warp == self.design.warps:
                with cute.arch.elect_one():
                    self.produce(sources, base, ring, work)
        else:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_increase(240)
            self.consume(warp, target, base, ring, operands, work)

    def _corner(self, work: Work, index: Int32) -> tuple[Int32, Int32, Int32]:
        """The batch and first element of this block's tile."""
        (batch, p, q), position = work.order.locate(index), work.cluster.position()
        return (
            batch,
            (p * work.cluster.p + position.p) * self.tile_p,
            (q * work.cluster.q + position.q) * self.tile_q,
        )

    def _k_range(self, work: Work) -> tuple[Int32, Int32]:
        """This block's first K tile, and how many it has."""
        rank, longer = work.cluster.position().k, work.k_tiles - work.k_share * work.cluster.k
        if self.max_cluster[2] == 1:
            return Int32(0), work.k_tiles
        return rank * work.k_share + cutlass.min(rank, longer), work.k_share + Int32(rank < longer)

    def _multicast_masks(self, cluster: Cluster) -> list[Int32 | None]:
        rank, position = cute.arch.block_idx_in_cluster(), cluster.position()
        left = ((cluster.q - 1) * (1 + (1 << cluster.p))) << (rank - position.q * cluster.p)
        right = ((cluster.p - 1) * 3) << (rank - position.p)
        return [left if self.max_cluster[1] > 1 else None, right if self.max_cluster[0] > 1 else None]

    def _load(self, sources: Any, spots: Any, base: Int32, ring: Ring, position: Int32, work: Work) -> None:
        """Start filling one stage."""
        filled, masks = ring.filled(position), self._multicast_masks(work.cluster)
        pipeline.expect_bytes(filled, sum(loader.bytes for loader in self.loaders))
        for side, loader in enumerate(self.loaders):
            tile = base + self.memory.tiles[side] + ring.stage(position) * loader.bytes
            loader.load(sources[side], spots[side], tile, filled, masks[side], work.policies[side])

    @cute.jit
    def produce(self, sources: tuple[Int64, Int64], base: Int32, ring: Ring, work: Work) -> None:
        cluster = work.cluster
        shares = self.loaders[0].share(cluster.position().q), self.loaders[1].share(cluster.position().p)
        first_k, k_tiles = self._k_range(work)
        index = cute.arch.cluster_idx()[0]
        batch, p, q = self._corner(work, index)
        ptx.wait_for_previous_kernel(self.variant.arch)

        position = Int32(0)
        while index < work.order.count:
            for step in cutlass.range(k_tiles, unroll=1):
                ring.wait_until_free(position)
                k = (first_k + step) * self.tile_k
                self._load(
                    sources, ((batch, p, k, shares[0]), (batch, q, k, shares[1])), base, ring, position, work
                )
                position = ring.next(position)
            index += work.clusters
            batch, p, q = self._corner(work, index)
        if cluster.sharers > 1:
            # Other blocks release stages here, so this one must outlive their last release.
            for _ in cutlass.range(self.design.stages, unroll=1):
                ring.wait_until_free(position)
                position = ring.next(position)

    @cute.jit
    def consume(
        self, warp: Int32, target: Int64, base: Int32, ring: Ring, operands: Operands, work: Work
    ) -> None:
        team, member = warp // self.team_warps, warp % self.team_warps
        _, k_tiles = self._k_range(work)
        emit = self._emitter(
            base + self.memory.staging + warp * self.staging.bytes_per_warp, target, operands
        )
        index = cute.arch.cluster_idx()[0] + team * work.clusters
        position = ring.skip(Int32(0), team * k_tiles)
        ptx.wait_for_previous_kernel(self.variant.arch)

        while index < work.order.count:
            batch, p, q = self._corner(work, index)
            place = self.epilogue.place(
                batch, p + member * 16, q, operands.extents.out_p, operands.extents.out_q
            )
            self.epilogue.prefetch(place, operands.epilogue)
            if cutlass.const_expr(self.pingpong):
                if index >= work.clusters:
                    cute.arch.barrier(barrier_id=1 + team, number_of_threads=256)
            has_next = work.order.count - index > work.clusters
            accumulators = self.multiply(member, base, ring, position, k_tiles, work.cluster, team, has_next)
            self.finish(accumulators, place, warp, base, operands, work.cluster, emit)
            position = ring.skip(position, self.teams * k_tiles)
            index += self.teams * work.clusters
        if cutlass.const_expr(self.design.store == "tma"):
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def multiply(
        self,
        member: Int32,
        base: Int32,
        ring: Ring,
        position: Int32,
        k_tiles: Int32,
        cluster: Cluster,
        team: Int32,
        has_next: Boolean,
    ) -> cute.Tensor:
        """The main loop of one tile."""
        left, right = self.loaders
        mma = self._mma()
        mine = mma.get_slice((member >> 2) * 128)
        lefts = mma.make_fragment_A(mine.partition_A(left.tiles(base + self.memory.tiles[0], ring.stages)))
        rights = mma.make_fragment_B(mine.partition_B(right.tiles(base + self.memory.tiles[1], ring.stages)))
        accumulators = cute.make_rmem_tensor(
            mma.partition_shape_C((self.tile_p, self.tile_q)), mma.op.acc_dtype
        )
        # Each block that loaded a share of a stage hears from one lane of this warp.
        lane = cute.arch.lane_idx()
        peer = (cute.arch.block_idx_in_cluster() & -cluster.sharers) + (lane & (cluster.sharers - 1))
        releases = lane < cluster.sharers

        previous = position
        for step in cutlass.range(k_tiles, unroll=1):
            ring.wait_until_filled(position)
            self._issue(accumulators, lefts, rights, ring.stage(position), step > 0)
            warpgroup.wait_group(1)
            ring.release(previous, peer, releases & (step > 0))
            previous, position = position, ring.next(position)
        if cutlass.const_expr(self.pingpong):
            if has_next:
                cute.arch.barrier_arrive(barrier_id=2 - team, number_of_threads=256)
        warpgroup.wait_group(0)
        ring.release(previous, peer, releases)
        return accumulators

    def _mma(self) -> cute.TiledMma:
        left, right = self.loaders
        types = TYPES[left.dtype], TYPES[right.dtype]
        accumulator, layout = TYPES[str(self.variant.accumulator)], (self.team_warps // 4, 1, 1)
        return make_trivial_tiled_mma(
            *types, left.major_mode, right.major_mode, accumulator, layout, (64, self.tile_q)
        )

    def _issue(
        self, accumulators: cute.Tensor, lefts: cute.Tensor, rights: cute.Tensor, stage: Int32, add: Any
    ) -> None:
        """Start the instructions for one stage. Unless `add`, the first overwrites the accumulators."""
        mma = self._mma()
        warpgroup.fence()
        for k in range(cute.size(lefts, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, True if k else add)
            cute.gemm(
                mma, accumulators, lefts[None, None, k, stage], rights[None, None, k, stage], accumulators
            )
        warpgroup.commit_group()

    @cute.jit
    def finish(
        self,
        accumulators: cute.Tensor,
        place: Place,
        warp: Int32,
        base: Int32,
        operands: Operands,
        cluster: Cluster,
        emit: cutlass.Constexpr[Any],
    ) -> None:
        is_owner = Boolean(True)
        if cutlass.const_expr(self.max_cluster[2] > 1):
            if cluster.k > 1:
                if cutlass.const_expr(self.memory.inbox_reuses_stages):
                    pipeline.sync_cluster()
                barrier = base + self.memory.inbox_barriers + warp * 8
                is_owner = add_across_cluster(accumulators, cluster, warp, base + self.memory.inbox, barrier)
        if is_owner:
            self.epilogue.finish(accumulators, place, operands.epilogue, emit)

    def _emitter(self, buffers: Int32, target: Int64, operands: Operands) -> Any:
        if self.design.store == "tma":
            return partial(self.staging.store_by_tma, buffers, target)
        if self.design.store == "staged":
            return partial(self.staging.store_by_lanes, buffers, operands.out)
        return lambda fragment, values, _: fragment.store(operands.out, self.out.dtype, values)
