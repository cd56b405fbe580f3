"""The Hopper GEMM: persistent blocks in which one warp loads by TMA and the others run WGMMA.

In the cooperative schedule the consumer warpgroups share each tile. In ping-pong they take tiles in
turn, so that one's epilogue runs under the other's main loop.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.schema import Schedule, Variant
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.entry import ceil_div
from cubinet_aot.kernels.gemm import pipeline, tma
from cubinet_aot.kernels.gemm.block_scales import BlockScales
from cubinet_aot.kernels.gemm.epilogue import Epilogue
from cubinet_aot.kernels.gemm.fragment import Place
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.pipeline import Cluster, Ring
from cubinet_aot.kernels.gemm.scheduler import TileOrder
from cubinet_aot.kernels.gemm.split_k import add_across_cluster
from cubinet_aot.kernels.gemm.staging import Staging
from cubinet_aot.kernels.gemm.tiles import DenseTiles, GroupedTiles, Tile
from cubinet_aot.kernels.gemm.wgmma import MainLoop, Reader

_KEEP, _STREAM = 0x1000000000000000, 0x12F0000000000000  # L2 policies: evict normally, evict first


class Work(NamedTuple):
    """How the problem is dealt out to clusters."""

    operands: Operands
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
        design, gated = self.design, self.oriented(False, self.gated)
        self.teams = 2 if design.schedule == "pingpong" else 1  # a team of warps works on one tile
        self.team_warps = design.warps // self.teams
        self.max_cluster = (*self.oriented(*design.cluster[:2]), design.cluster[2])
        self.memory = SharedMemory(variant)
        self.shared_memory = self.memory.size
        self.loaders = (
            tma.TileLoader(self.left.dtype, self.tile_p, self.tile_k, k_major=self.left_k_major, gated=gated[0]),
            tma.TileLoader(self.right.dtype, self.tile_q, self.tile_k, k_major=self.right_k_major, gated=gated[1]),
        )
        self.tiles = GroupedTiles(self) if variant.grouped else DenseTiles(self)
        self.scales = BlockScales(self, self.memory.scale_bytes) if variant.block_scaled else None
        self.main_loop = MainLoop(variant, self.loaders, self.team_warps, self.scales)
        self.epilogue = Epilogue(variant, self.main_loop.slabs, self.tile_q, 16 * self.team_warps)
        self.staging = Staging(self.out.dtype, self.epilogue.columns, self.memory.staging_buffers, variant.arch)
        # Taking registers from the producer needs it to be a whole warpgroup.
        accumulators = (self.main_loop.slabs + self.main_loop.promotes) * self.tile_q // 2
        self.reallocates = design.warps > 4 and accumulators > 64
        self.registers = (40, 232) if variant.grouped or variant.block_scaled else (24, 240)
        self.threads = 32 * (design.warps + (4 if self.reallocates else 1))

    def _cluster(self, extents: tuple[Any, ...]) -> Cluster:
        """Makes constants of the extents that this design does not cluster."""
        pairs = zip(extents, self.max_cluster, strict=True)
        return Cluster(*(extent if most > 1 else Int32(1) for extent, most in pairs))

    @cute.jit
    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        extents, (left, right) = operands.extents, self.loaders
        cluster = self._cluster((*self.oriented(schedule.cluster_m, schedule.cluster_n), schedule.split))
        p_tiles, q_tiles = (ceil_div(extents.p, self.tile_p * cluster.p), ceil_div(extents.q, self.tile_q * cluster.q))
        order = TileOrder.of(extents.batches, p_tiles, q_tiles, schedule.band)
        clusters, k_tiles = schedule.clusters, ceil_div(extents.k, self.tile_k)
        if cutlass.const_expr(not self.variant.grouped):
            if (cluster.k > 1) | (clusters > order.count):
                clusters = order.count
        policies = self.oriented(Int64(_KEEP), _KEEP + Int64(schedule.stream_b & 1) * (_STREAM - _KEEP))
        work = Work(operands, order, cluster, clusters, k_tiles, k_tiles // cluster.k, policies, schedule.stagger)

        batches = self.oriented(extents.batches, extents.groups)
        tma.PROMO = 3 - (schedule.stream_b >> 1)
        left_map = left.describe(operands.left, batches[0], extents.p, extents.k, cluster.q)
        right_map = right.describe(operands.right, batches[1], extents.q, extents.k, cluster.p)
        out_map = left_map
        if cutlass.const_expr(self.design.store == "tma"):
            out_map = self.staging.describe(operands.out, extents.batches, extents.out_p, extents.out_q)
        blocks = cluster.sharers * cluster.k
        self.kernel(left_map, right_map, out_map, work).launch(
            grid=[blocks * clusters, 1, 1],
            block=[self.threads, 1, 1],
            cluster=[blocks, 1, 1],
            smem=self.shared_memory,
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
        work: Work,
    ) -> None:
        work = work._replace(cluster=self._cluster(work.cluster))
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
        ring = Ring(base + self.memory.ring_barriers, self.design.stages)
        sources, target = (tma.handle(left), tma.handle(right)), tma.handle(out)

        if warp == 0:
            if lane < self.design.stages:
                ring.init(lane, 1 + 32 * self.variant.block_scaled, self.team_warps * work.cluster.sharers)
            if lane < self.design.warps:
                pipeline.init_barrier(base + self.memory.inbox_barriers + lane * 8, 1)
            cute.arch.mbarrier_init_fence()
        elif warp == 1:
            ptx.asm("prefetch.tensormap [$0]; prefetch.tensormap [$1]; prefetch.tensormap [$2];", *sources, target)
        cute.arch.sync_threads()
        if work.cluster.sharers * work.cluster.k > 1:
            pipeline.sync_cluster()

        if warp >= self.design.warps:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_decrease(self.registers[0])
            if warp == self.design.warps:
                self.produce(sources, base, ring, work)
        else:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_increase(self.registers[1])
            self.consume(warp, target, base, ring, work)

    def _find(self, cursor: Any, index: Int32, work: Work) -> tuple[Any, Tile]:
        return self.tiles.find(cursor, index, work.order, work.cluster, work.operands.extents, work.operands.groups)

    def _first_tile(self, index: Int32, work: Work) -> tuple[Any, Tile]:
        """Also waits for the previous kernel, as late as it can: groups are read from global memory."""
        if self.variant.grouped:
            ptx.wait_for_previous_kernel(self.variant.arch)
        found = self._find(self.tiles.cursor(), index, work)
        if not self.variant.grouped:
            ptx.wait_for_previous_kernel(self.variant.arch)
        return found

    def _k_range(self, tile: Tile, work: Work) -> tuple[Int32, Int32]:
        """This block's first K tile, and how many it has. A blank tile multiplies one from past the edge."""
        if self.variant.grouped:
            return ptx.select(tile.is_blank, work.k_tiles, 0), ptx.select(tile.is_blank, 1, work.k_tiles)
        if self.max_cluster[2] == 1:
            return Int32(0), work.k_tiles
        rank, longer = work.cluster.position().k, work.k_tiles - work.k_share * work.cluster.k
        return rank * work.k_share + cutlass.min(rank, longer), work.k_share + Int32(rank < longer)

    def _load(self, sources: Any, tile: Tile, k: Int32, base: Int32, ring: Ring, position: Int32, work: Work) -> None:
        """Start filling one stage."""
        cluster, filled, stage = work.cluster, ring.filled(position), ring.stage(position)
        rank, own = cute.arch.block_idx_in_cluster(), cluster.position()
        # Blocks that differ only along Q share the left tile, and those that differ only along P the right.
        masks = (
            ((cluster.q - 1) * (1 + (1 << cluster.p))) << (rank - own.q * cluster.p),
            ((cluster.p - 1) * 3) << (rank - own.p),
        )
        batches = self.oriented(tile.batch, tile.group)
        with cute.arch.elect_one():
            pipeline.expect_bytes(filled, sum(loader.bytes for loader in self.loaders))
            for side, loader in enumerate(self.loaders):
                spot = batches[side], (tile.p, tile.q)[side], k, loader.share(own[1 - side])
                address = base + self.memory.tiles[side] + stage * loader.bytes
                mask = masks[side] if self.max_cluster[1 - side] > 1 else None
                loader.load(sources[side], spot, address, filled, mask, work.policies[side])
        if self.scales:
            address = base + self.memory.scales + stage * self.scales.stage_bytes
            self.scales.load(work.operands.scales, tile, k, work.operands.extents.k, address, filled)

    @cute.jit
    def produce(self, sources: tuple[Int64, Int64], base: Int32, ring: Ring, work: Work) -> None:
        index, position = cute.arch.cluster_idx()[0], Int32(0)
        cursor, tile = self._first_tile(index, work)
        while tile.exists:
            first_k, k_tiles = self._k_range(tile, work)
            turn = (index & 1023) * work.stagger % k_tiles
            for _ in cutlass.range(k_tiles, unroll=1):
                ring.wait_until_free(position)
                self._load(sources, tile, (first_k + turn) * self.tile_k, base, ring, position, work)
                position, turn = ring.next(position), ptx.select(turn == k_tiles - 1, 0, turn + 1)
            index += work.clusters
            cursor, tile = self._find(cursor, index, work)
        if (work.cluster.sharers > 1) | self.variant.block_scaled:
            # Other blocks release stages here, and scales may be in flight, so this warp stays to the end.
            for _ in cutlass.range(self.design.stages, unroll=1):
                ring.wait_until_free(position)
                position = ring.next(position)

    @cute.jit
    def consume(self, warp: Int32, target: Int64, base: Int32, ring: Ring, work: Work) -> None:
        team, member, lane = warp // self.team_warps, warp % self.team_warps, cute.arch.lane_idx()
        sharers = work.cluster.sharers
        peer = (cute.arch.block_idx_in_cluster() & -sharers) + (lane & (sharers - 1))
        reader = Reader(base, member, ring, peer, lane < sharers)
        emit = self._emitter(base + self.memory.staging + warp * self.staging.bytes_per_warp, target, work.operands)
        index, position = (cute.arch.cluster_idx()[0] + team * work.clusters, ring.skip(Int32(0), team * work.k_tiles))
        cursor, tile = self._first_tile(index, work)
        while tile.exists:
            place = self.epilogue.place(tile.batch, tile.p + member * 16, tile.q, tile.p_end, tile.q_end)
            self.epilogue.prefetch(place, work.operands.epilogue)
            _, k_tiles = self._k_range(tile, work)
            self._take_turn(team, index >= work.clusters)
            pass_turn = partial(self._pass_turn, team, work.order.count - index > work.clusters)
            accumulators = self.main_loop.run(reader, position, k_tiles, pass_turn)
            self.finish(accumulators, place, warp, base, work, emit)
            position, index = ring.skip(position, self.teams * k_tiles), index + self.teams * work.clusters
            cursor, tile = self._find(cursor, index, work)
        if cutlass.const_expr(self.design.store == "tma"):
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _take_turn(self, team: Int32, follows_a_tile: Boolean) -> None:
        if self.teams == 2:
            ptx.asm("@$1 bar.sync $0, 256;", 1 + team, follows_a_tile)

    def _pass_turn(self, team: Int32, precedes_a_tile: Boolean) -> None:
        if self.teams == 2:
            ptx.asm("@$1 bar.arrive $0, 256;", 2 - team, precedes_a_tile)

    @cute.jit
    def finish(
        self,
        accumulators: cute.Tensor,
        place: Place,
        warp: Int32,
        base: Int32,
        work: Work,
        emit: cutlass.Constexpr[Any],
    ) -> None:
        is_owner = Boolean(True)
        if cutlass.const_expr(self.max_cluster[2] > 1):
            if work.cluster.k > 1:
                if cutlass.const_expr(self.memory.inbox_reuses_stages):
                    pipeline.sync_cluster()
                inbox, barrier = base + self.memory.inbox, base + self.memory.inbox_barriers + warp * 8
                is_owner = add_across_cluster(accumulators, work.cluster, warp, inbox, barrier)
        if is_owner:
            self.epilogue.finish(accumulators, place, work.operands.epilogue, emit)

    def _emitter(self, buffers: Int32, target: Int64, operands: Operands) -> Any:
        if self.design.store == "direct":
            return lambda fragment, values, _: fragment.store(operands.out, self.out.dtype, values)
        if self.design.store == "staged":
            return partial(self.staging.store_by_lanes, buffers, operands.out)
        if self.variant.grouped:
            return partial(self.staging.store_in_group, buffers, target, operands.out)
        return partial(self.staging.store_by_tma, buffers, target)
