"""The warp-level GEMM, for every chip from Ampere on: a `cp.async` pipeline feeds `mma.sync`.

Float32 at full precision has no tensor-core instruction, and takes fused multiply-adds in the same layout.
"""

from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cubinet.format.schema import Schedule, Variant
from cubinet_aot.families.warp_layout import warp_grid
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import ceil_div
from cubinet_aot.kernels.common.numeric import to_floats
from cubinet_aot.kernels.gemm.epilogue.finish import Epilogue
from cubinet_aot.kernels.gemm.epilogue.fragment import assign
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.scheduler import TileOrder
from cubinet_aot.kernels.gemm.sm80.tiles import STEP, Source, WarpTile
from cubinet_aot.kernels.gemm.staging import Staging

_INSTRUCTIONS = {
    ("float16", "float32"): "m16n8k16.row.col.f32.f16.f16.f32",
    ("float16", "float16"): "m16n8k16.row.col.f16.f16.f16.f16",
    ("bfloat16", "float32"): "m16n8k16.row.col.f32.bf16.bf16.f32",
    ("float32", "float32"): "m16n8k8.row.col.f32.tf32.tf32.f32",
    ("int8", "int32"): "m16n8k32.row.col.s32.s8.s8.s32",
    ("uint8", "int32"): "m16n8k32.row.col.s32.u8.u8.s32",
}


class WarpGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        design, self.threads = self.design, 32 * self.design.warps
        self.warps_p, self.warps_q = warp_grid(design)
        self.rows, self.columns = self.tile_p // self.warps_p, self.tile_q // self.warps_q
        self.tiles = (
            WarpTile(self.left, self.tile_p, self.tile_k, self.threads, k_major=self.left_k_major, gated=False),
            WarpTile(self.right, self.tile_q, self.tile_k, self.threads, k_major=self.right_k_major, gated=self.gated),
        )
        self.stage_bytes = self.tiles[0].bytes + self.tiles[1].bytes
        self.shared_memory = design.stages * self.stage_bytes
        self.steps = self.tile_k * self.tiles[0].size // STEP
        self.block_size = 2 if variant.accumulator == "float16" else 4  # registers for a 16 × 8 block
        self.register_type = Float32 if variant.accumulator == "float32" else Int32
        self.epilogue = Epilogue(variant, self.rows // 16, self.columns, 16)
        self.staging = Staging(self.out.dtype, self.epilogue.columns, 1, variant.arch)

    @cute.jit
    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        extents = operands.extents
        p_tiles, q_tiles = ceil_div(extents.p, self.tile_p), ceil_div(extents.q, self.tile_q)
        order = TileOrder.of(extents.batches, p_tiles, q_tiles, schedule.band)
        self.kernel(operands, order, ceil_div(extents.k, self.tile_k)).launch(
            grid=[order.count, 1, 1],
            block=[self.threads, 1, 1],
            smem=self.shared_memory,
            min_blocks_per_mp=1,
            use_pdl=ptx.overlaps_launches(self.variant.arch),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, operands: Operands, order: TileOrder, k_tiles: Int32) -> None:
        extents, warp = operands.extents, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
        batch, p, q = order.locate(cute.arch.block_idx()[0])
        p, q = p * self.tile_p, q * self.tile_q
        corner = warp % self.warps_p * self.rows, warp // self.warps_p * self.columns
        sources = (
            Source(operands.left, batch, p, extents.p, extents.k),
            Source(operands.right, batch, q, extents.out_q, extents.k),
        )
        registers = cute.make_rmem_tensor((self.block_size, self.columns // 8, self.rows // 16), self.register_type)
        registers.fill(0)
        ptx.wait_for_previous_kernel(self.variant.arch)
        if cutlass.const_expr(self.variant.uses_tensor_cores):
            self.multiply(registers, sources, base, corner, k_tiles)
        else:
            self.multiply_exactly(registers, sources, base, corner, k_tiles)

        # The stages become the staging buffers.
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        place = self.epilogue.place(batch, p + corner[0], q + corner[1], extents.out_p, extents.out_q)
        preloaded = self.epilogue.preload(place, operands.epilogue)
        emit = partial(self.staging.store_by_vectors, base + warp * self.staging.bytes_per_warp, operands.out)
        self.epilogue.finish(self._unpacked(registers), place, operands.epilogue, preloaded, emit)

    def _fetch(self, sources: tuple[Source, Source], k_tile: Any, stage: Int32) -> None:
        self.tiles[0].fetch(sources[0], k_tile * self.tile_k, stage)
        self.tiles[1].fetch(sources[1], k_tile * self.tile_k, stage + self.tiles[0].bytes)

    def _next(self, stage: Int32, base: Int32) -> Int32:
        return ptx.select(stage == base + self.shared_memory - self.stage_bytes, base, stage + self.stage_bytes)

    @cute.jit
    def _start(self, sources: tuple[Source, Source], base: Int32) -> Int32:
        """Fill all stages but one, and wait for the first. Returns the one left."""
        for k_tile in cutlass.range(self.design.stages - 1, unroll=1):
            self._fetch(sources, k_tile, base + k_tile * self.stage_bytes)
            cute.arch.cp_async_commit_group()
        self._wait_for_stage()
        return base + self.shared_memory - self.stage_bytes

    def _wait_for_stage(self) -> None:
        cute.arch.cp_async_wait_group(self.design.stages - 2)
        cute.arch.sync_threads()

    @cute.jit
    def multiply(self, registers: cute.Tensor, sources: Any, base: Int32, corner: Any, k_tiles: Int32) -> None:
        """Each step reads the next step's operands before it multiplies its own."""
        stage, free = base, self._start(sources, base)
        words = self._read(stage, corner, 0)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            for step in cutlass.range_constexpr(self.steps):
                if cutlass.const_expr(step == self.steps - 1):
                    self._wait_for_stage()
                    stage, free = self._next(stage, base), stage
                following = self._read(stage, corner, (step + 1) % self.steps)
                self._multiply_step(registers, words)
                if cutlass.const_expr(step == 0):
                    self._fetch(sources, k_tile + self.design.stages - 1, free)
                    cute.arch.cp_async_commit_group()
                words = following

    def _read(self, stage: Int32, corner: tuple[Int32, Int32], step: int) -> list[Int32]:
        """A's registers for each slab, then B's for each block."""
        (left, right), words = self.tiles, []
        for row in range(0, self.rows, 16):
            words += left.read(stage, corner[0], row, step, rows_first=True)
        for row in range(0, self.columns, 16):
            words += right.read(stage + left.bytes, corner[1], row, step, rows_first=False)
        if self.variant.precision == "tf32":
            return [ptx.compute("cvt.rna.tf32.f32", Int32, word.bitcast(Float32)) for word in words]
        return words

    def _multiply_step(self, registers: cute.Tensor, words: list[Int32]) -> None:
        count, slabs = self.block_size, self.rows // 16
        operands = ", ".join(
            ptx.registers(*span) for span in ((0, count), (count, 4), (count + 4, 2), (count + 6, count))
        )
        text = f"mma.sync.aligned.{_INSTRUCTIONS[self.left.dtype, str(self.variant.accumulator)]} {operands};"
        for block in range(self.columns // 8):
            # Turning back at each end keeps one operand in the tensor core's reuse cache.
            for slab in range(slabs)[:: -1 if block % 2 else 1]:
                a, b, sums = (words[4 * slab :][:4], words[4 * slabs + 2 * block :][:2], registers[None, block, slab])
                assign(
                    sums, ptx.asm(text, *a, *b, *(sums[i] for i in range(count)), results=[self.register_type] * count)
                )

    @cute.jit
    def multiply_exactly(self, registers: cute.Tensor, sources: Any, base: Int32, corner: Any, k_tiles: Int32) -> None:
        stage, free = base, self._start(sources, base)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            self._fetch(sources, k_tile + self.design.stages - 1, free)
            cute.arch.cp_async_commit_group()
            for k in cutlass.range(0, self.tile_k, 4, unroll=2):
                self._add_products(registers, stage, corner, k)
            self._wait_for_stage()
            stage, free = self._next(stage, base), stage

    def _add_products(self, registers: cute.Tensor, stage: Int32, corner: tuple[Int32, Int32], k: Int32) -> None:
        (left, right), lane = self.tiles, cute.arch.lane_idx()
        rows = [left.read_along_k(stage, corner[0] + (lane >> 2) + row, k) for row in range(0, self.rows, 8)]
        for block in range(self.columns // 8):
            for side in range(2):
                column = right.read_along_k(stage + left.bytes, corner[1] + (lane & 3) * 2 + block * 8 + side, k)
                for i, row in enumerate(rows):
                    total = registers[i % 2 * 2 + side, block, i // 2]
                    for x, y in zip(row, column, strict=True):
                        total = ptx.compute("fma.rn.f32", Float32, x.bitcast(Float32), y.bitcast(Float32), total)
                    registers[i % 2 * 2 + side, block, i // 2] = total

    def _unpacked(self, registers: cute.Tensor) -> cute.Tensor:
        if self.block_size == 4:
            return registers
        values = cute.make_rmem_tensor(2 * cute.size(registers), Float32)
        assign(values, [value for i in range(cute.size(registers)) for value in to_floats(registers[i], "float16")])
        return values
