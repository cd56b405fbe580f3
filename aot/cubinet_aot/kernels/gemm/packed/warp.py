"""The warp-level GEMM on packed weights, for every chip from Ampere on: `cp.async` feeds `mma.sync`.

A block takes one panel of the weights, and each of its four warps one slab.
"""

from functools import partial

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.schema import Schedule, Variant
from cubinet.format.weights.layout import CELL_DEPTH, SLAB_ROWS, VECTOR_BYTES
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.common.entry import Stream
from cubinet_aot.kernels.gemm.epilogue.finish import Epilogue
from cubinet_aot.kernels.gemm.operands import Operands
from cubinet_aot.kernels.gemm.packed.cells import scale_rows
from cubinet_aot.kernels.gemm.packed.mma import accumulators, multiply_cell
from cubinet_aot.kernels.gemm.packed.operands import PackedGemm
from cubinet_aot.kernels.gemm.raster import Raster
from cubinet_aot.kernels.gemm.sm80.tiles import Source, WarpTile


class WarpPackedGemm(PackedGemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.threads = 32 * self.design.warps
        self.activations = WarpTile(self.right, self.tile_q, CELL_DEPTH, self.threads, k_major=True, gated=False)
        self.stage_bytes = self.activations.bytes + self.cells.layout.cell_bytes  # in that order
        self.shared_memory = self.design.stages * self.stage_bytes
        self.epilogue = Epilogue(variant, 1, self.tile_q, slab_pitch=SLAB_ROWS)

    @cute.jit
    def launch(self, operands: Operands, config: Schedule, stream: Stream) -> None:
        extents = operands.extents
        p_tiles, q_tiles = ceil_div(extents.p, self.tile_p), ceil_div(extents.q, self.tile_q)
        raster = Raster.of(extents.batches, p_tiles, q_tiles, config.band)
        self.kernel(operands, raster, ceil_div(extents.k, CELL_DEPTH)).launch(
            grid=[raster.count, 1, 1],
            block=[self.threads, 1, 1],
            smem=self.shared_memory,
            min_blocks_per_mp=1,
            use_pdl=ptx.overlaps_launches(self.variant.arch),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, operands: Operands, raster: Raster, k_tiles: Int32) -> None:
        extents, warp = operands.extents, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        smem, stages = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()), self.design.stages
        batch, p, q = raster.locate(cute.arch.block_idx()[0])
        p, q = p * self.tile_p, q * self.tile_q
        activations = Source(operands.right, batch, q, extents.q, extents.k)
        fetch = partial(self._fetch, activations, self.cells.address(operands.left, batch, p, 0), smem, k_tiles)
        totals = accumulators(self.tile_q)

        ptx.wait_for_previous_kernel(self.variant.arch)
        scales = self.cells.row_scales(operands, batch, p + warp * SLAB_ROWS)
        for k_tile in cutlass.range(stages - 1, unroll=1):
            fetch(k_tile)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            # The oldest fetch has landed for every thread; and all have read the stage before, so that one is empty.
            cute.arch.cp_async_wait_group(stages - 2)
            cute.arch.sync_threads()
            fetch(k_tile + stages - 1)
            self._multiply_stage(totals, smem + k_tile % stages * self.stage_bytes, warp)
        cute.arch.cp_async_wait_group(0)  # a block must outlive its copies

        scale_rows(totals, scales)
        place = self.epilogue.place(batch, p + warp * SLAB_ROWS, q, extents.out_p, extents.out_q)
        preloaded = self.epilogue.preload(place, operands.epilogue)
        self.epilogue.finish(totals, place, operands.epilogue, preloaded, self.direct_store(operands))

    def _fetch(self, activations: Source, first_cell: Int64, smem: Int32, k_tiles: Int32, k_tile: Int32) -> None:
        """Past K it reads nothing, so every turn of a loop commits one group."""
        stage, size = smem + k_tile % self.design.stages * self.stage_bytes, self.cells.layout.cell_bytes
        self.activations.fetch(activations, k_tile * CELL_DEPTH, stage)
        for first in range(0, size, self.threads * VECTOR_BYTES):
            byte = first + cute.arch.thread_idx()[0] * VECTOR_BYTES
            source = first_cell + Int64(k_tile) * size + Int64(byte)
            text = f"@$2 cp.async.cg.shared.global.L2::128B [$0], [$1], {VECTOR_BYTES};"
            ptx.asm(text, stage + self.activations.bytes + byte, source, (byte < size) & (k_tile < k_tiles))
        cute.arch.cp_async_commit_group()

    def _multiply_stage(self, totals: cute.Tensor, stage: Int32, warp: Int32) -> None:
        def activations(step: int) -> list[Int32]:
            rows = range(0, self.tile_q, 16)
            return [
                word for row in rows for word in self.activations.read(stage, Int32(0), row, step, rows_first=False)
            ]

        slab = stage + self.activations.bytes + warp * self.cells.layout.slab_bytes
        multiply_cell(self.cells, [totals], [slab], lambda steps: [activations(step) for step in steps])
