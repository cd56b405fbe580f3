"""The Hopper GEMM: persistent blocks in which one warp loads by TMA and the others multiply.

In the cooperative schedule the consumer warpgroups share each tile. In ping-pong they take tiles in
turn, so that one's epilogue runs under the other's main loop.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import Schedule, Variant
from cubinet_aot.families.hopper_memory import CAPACITY, SharedMemory
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm import tma
from cubinet_aot.kernels.gemm.epilogue.finish import Epilogue
from cubinet_aot.kernels.gemm.epilogue.fragment import Place
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.sm90 import pipeline
from cubinet_aot.kernels.gemm.sm90.block_scales import BlockScales
from cubinet_aot.kernels.gemm.sm90.fma import FmaLoop
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, Reader, Ring
from cubinet_aot.kernels.gemm.sm90.prefetch import prefetch_weights
from cubinet_aot.kernels.gemm.sm90.producer import Producer
from cubinet_aot.kernels.gemm.sm90.split_k import add_across_cluster
from cubinet_aot.kernels.gemm.sm90.tiles import Tile
from cubinet_aot.kernels.gemm.sm90.wgmma import MainLoop
from cubinet_aot.kernels.gemm.sm90.work import Dealer, Work
from cubinet_aot.kernels.gemm.staging import Staging

_KEEP, _STREAM = 0x1000000000000000, 0x12F0000000000000  # L2 policies: evict normally, evict first
_PREFETCHED_LINES = 384, 256  # with one block on a multiprocessor, and with two; more is slower
_LONG_READ = 48 * 10**6  # bytes of B


class HopperGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        design, gated = self.design, self.oriented(False, self.gated)
        self.teams = 2 if design.schedule == "pingpong" else 1  # a team of warps works on one tile
        self.team_warps = design.warps // self.teams
        self.memory = SharedMemory(variant)
        self.shared_memory = self.memory.size
        types = [cutlass.TFloat32 if variant.precision == "tf32" else TYPES[x.dtype] for x in (self.left, self.right)]
        self.loaders = (
            tma.TileLoader(types[0], self.tile_p, self.tile_k, k_major=self.left_k_major, gated=gated[0]),
            tma.TileLoader(types[1], self.tile_q, self.tile_k, k_major=self.right_k_major, gated=gated[1]),
        )
        self.dealer = Dealer(self)
        self.scales = BlockScales(self, self.memory.scale_bytes) if variant.block_scaled else None
        self.producer = Producer(self, self.dealer, self.memory, self.loaders, self.scales)
        self.main_loop: FmaLoop | MainLoop
        if variant.uses_tensor_cores:
            self.main_loop = MainLoop(variant, self.loaders, self.team_warps, self.scales)
        else:
            self.main_loop = FmaLoop(self.loaders, self.memory)
        self.epilogue = Epilogue(variant, self.main_loop.slabs, self.tile_q, 16 * self.team_warps)
        self.staging = Staging(
            self.out.dtype,
            self.epilogue.columns,
            self.memory.staging_buffers,
            variant.arch,
            transposed=not self.epilogue.q_is_contiguous,
        )
        # Taking registers from the producer needs it to be a whole warpgroup.
        self.reallocates = design.warps > 4 and self.main_loop.registers > 64
        self.registers = (40, 232) if variant.grouped or variant.block_scaled else (24, 240)
        self.threads = 32 * (design.warps + (4 if self.reallocates else 1 + variant.block_scaled))

    @cute.jit
    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        extents, work = operands.extents, self.dealer.deal(operands, schedule)
        cluster, batches = work.cluster, self.oriented(extents.batches, extents.groups)
        left = self._describe(0, operands.left, batches[0], extents.p, extents.k, cluster.q)
        right = self._describe(1, operands.right, batches[1], extents.q, extents.k, cluster.p)
        out = left[0]
        if cutlass.const_expr(self.design.store == "tma"):
            out = self.staging.describe(operands.out, extents.batches, extents.out_p, extents.out_q)
        policies = self.oriented(Int64(_KEEP), _KEEP + Int64(schedule.stream_b) * (_STREAM - _KEEP))
        blocks = cluster.sharers * cluster.k
        self.kernel(*left[:2], *right[:2], out, (left[2], right[2]), policies, work).launch(
            grid=[blocks * work.clusters, 1, 1],
            block=[self.threads, 1, 1],
            cluster=[blocks, 1, 1],
            smem=self._reserved_memory(work, schedule),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def _reserved_memory(self, work: Work, schedule: Schedule) -> Int32 | int:
        """On the host. Enough to keep a long launch at one block on each multiprocessor, if it has no more blocks.

        Behind a kernel that leaves no room, blocks would crowd in twos onto the multiprocessors that free up first.
        """
        if not self.memory.fits_twice:
            return self.shared_memory
        extents = work.operands.extents
        weights = Int64(extents.groups) * Int64(self.oriented(extents.p, extents.q)[1]) * Int64(extents.k)
        spreads = (weights >= _LONG_READ // self.loaders[0].size) & (work.clusters <= schedule.clusters)
        return cutlass.max(Int32(self.shared_memory), Int32(spreads) * (CAPACITY // 2))

    @cute.jit
    def _describe(
        self, side: cutlass.Constexpr[int], matrix: Any, batches: Int32, rows: Int32, depth: Int32, sharers: Int32
    ) -> Any:
        """An operand's map for whole tiles, its map for the last, and that one's height."""
        height = self.loaders[side].height // sharers
        whole = self.loaders[side].describe(matrix, batches, rows, depth, height)
        edge, edge_height = whole.value, self._edge_height(side, rows, sharers)
        if edge_height != height:
            edge = self.loaders[side].describe(matrix, batches, rows, depth, edge_height).value
        return whole, replace(whole, value=edge), edge_height

    def _edge_height(self, side: int, rows: Int32, sharers: Int32) -> Int32:
        loader = self.loaders[side]
        if not loader.k_major:
            return loader.height // sharers
        # Groups end anywhere, so their short tiles get half a box.
        is_grouped = self.variant.grouped and side == self.design.swap
        return loader.edge_height(
            cutlass.min(rows, loader.rows // 2) if is_grouped else (rows - 1) % loader.rows + 1, sharers
        )

    @cute.kernel
    def kernel(
        self,
        left: cutlass.GridConstant[tma.TensorMap],
        left_edge: cutlass.GridConstant[tma.TensorMap],
        right: cutlass.GridConstant[tma.TensorMap],
        right_edge: cutlass.GridConstant[tma.TensorMap],
        out: cutlass.GridConstant[tma.TensorMap],
        edge_heights: tuple[Int32, Int32],
        policies: tuple[Int64, Int64],
        work: Work,
    ) -> None:
        work = work._replace(cluster=self.dealer.cluster(work.cluster))
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        # Adds zero. If the assembler knew that, it would reread the address from a slow register in every step.
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()) + (warp >> 8)
        base = cute.arch.make_warp_uniform(base)
        ring = Ring(base + self.memory.ring_barriers, self.design.stages)
        handles = [tma.handle(each) for each in (left, left_edge, right, right_edge, out)]
        maps = tuple([tma.Maps(handles[2 * side], handles[2 * side + 1], edge_heights[side]) for side in range(2)])

        if warp == 0:
            if lane < self.design.stages:
                writers = 1 + 32 * self.variant.block_scaled  # each lane that loads scales arrives itself
                ring.init(lane, writers, self.team_warps * self.main_loop.releases(work.cluster))
            if lane < self.design.warps:
                pipeline.init_barrier(base + self.memory.inbox_barriers + lane * 8, 1)
            cute.arch.mbarrier_init_fence()
        elif warp == 1:
            ptx.asm(" ".join([f"prefetch.tensormap [${i}];" for i in range(5)]), *handles)
        cute.arch.sync_threads()
        if work.cluster.sharers * work.cluster.k > 1:
            pipeline.sync_cluster()

        if warp >= self.design.warps:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_decrease(self.registers[0])
            if warp == self.design.warps:
                self.producer.load_tiles(maps, policies, base, ring, work)
            if cutlass.const_expr(self.variant.block_scaled):
                if warp == self.design.warps + 1:
                    self.producer.load_scales(base, ring, work)
        else:
            if cutlass.const_expr(self.reallocates):
                cute.arch.setmaxregister_increase(self.registers[1])
            self.consume(warp, handles[4], base, ring, work)

    @cute.jit
    def consume(self, warp: Int32, target: Int64, base: Int32, ring: Ring, work: Work) -> None:
        team, member, lane = warp // self.team_warps, warp % self.team_warps, cute.arch.lane_idx()
        sharers = work.cluster.sharers
        peer = (cute.arch.block_idx_in_cluster() & -sharers) + (lane & (sharers - 1))
        reader = Reader(base, member, ring, peer, lane < sharers)
        emit = self._emitter(base + self.memory.staging + warp * self.staging.bytes_per_warp, target, work.operands)
        index, position = (cute.arch.cluster_idx()[0] + team * work.clusters, ring.skip(Int32(0), team * work.k_tiles))
        cursor, tile = self.dealer.first(index, work, partial(self._prefetch, team, work))
        while tile.exists:
            place = self.epilogue.place(tile.batch, tile.p + member * 16, tile.q, tile.p_end, tile.q_end)
            preloaded = self.epilogue.preload(place, work.operands.epilogue)
            _, k_tiles = self.dealer.k_range(tile, work)
            self._take_turn(team, index >= work.clusters)
            pass_turn = partial(self._pass_turn, team, work.order.count - index > work.clusters)
            accumulators = self.main_loop.run(reader, position, k_tiles, pass_turn)
            finish = partial(self.epilogue.finish, accumulators, place, work.operands.epilogue, preloaded, emit)
            self._gather(accumulators, place, warp, base, work.cluster, finish)
            position, index = ring.skip(position, self.teams * k_tiles), index + self.teams * work.clusters
            cursor, tile = self.dealer.find(cursor, index, work)
        if cutlass.const_expr(self.design.store == "tma"):
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _prefetch(self, team: Int32, work: Work, tile: Tile) -> None:
        first, count = self.dealer.k_range(tile, work)
        k, lines = first * self.tile_k, _PREFETCHED_LINES[self.memory.fits_twice]
        depth = cutlass.min(count * self.tile_k, work.operands.extents.k - k)
        prefetch_weights(
            self, lines, 32 * self.team_warps, work.operands, tile._replace(exists=tile.exists & (team == 0)), k, depth
        )

    def _take_turn(self, team: Int32, follows_a_tile: Boolean) -> None:
        if self.teams == 2:
            ptx.asm("@$1 bar.sync $0, 256;", 1 + team, follows_a_tile)

    def _pass_turn(self, team: Int32, precedes_a_tile: Boolean) -> None:
        if self.teams == 2:
            ptx.asm("@$1 bar.arrive $0, 256;", 2 - team, precedes_a_tile)

    @cute.jit
    def _gather(
        self,
        accumulators: cute.Tensor,
        place: Place,
        warp: Int32,
        base: Int32,
        cluster: Cluster,
        finish: cutlass.Constexpr[Callable[[], None]],
    ) -> None:
        """Add up the parts of a split K, and `finish` in the warp that has the sums."""
        is_owner = Boolean(True)
        if cutlass.const_expr(self.dealer.max_cluster[2] > 1):
            if cluster.k > 1:
                if cutlass.const_expr(self.memory.inbox_reuses_stages):
                    pipeline.sync_cluster()
                inbox, barrier = base + self.memory.inbox, base + self.memory.inbox_barriers + warp * 8
                is_owner = add_across_cluster(accumulators, cluster, warp, inbox, barrier)
        if is_owner & (place.p < place.p_end) & (place.q < place.q_end):
            finish()

    def _emitter(self, buffers: Int32, target: Int64, operands: Operands) -> Any:
        if self.design.store == "direct":
            return lambda fragment, values, _: fragment.store(operands.out, self.out.dtype, values)
        if self.design.store == "staged":
            return partial(self.staging.store_by_lanes, buffers, operands.out)
        if self.variant.grouped:
            return partial(self.staging.store_in_group, buffers, target, operands.out)
        return partial(self.staging.store_by_tma, buffers, target)
