"""The Hopper main loop for packed weights and few rows, by `mma.sync`: WGMMA gains little under 32 rows.

A stage is one to four cells deep, and as many warps form a *team*. Each takes one of those cells for all the team's
slabs, so that it reads the activations once for all of them. At the end they trade sums, and each keeps one slab's.
"""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Float32, Int32, cute

from cubinet.format.weights.layout import CELL_DEPTH, STEP_DEPTH
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.families.units import LINE, VECTOR
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.packed.cells import Cells
from cubinet_aot.kernels.gemm.packed.mma import accumulators, multiply_cell
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, ConsumerWarp
from cubinet_aot.kernels.gemm.sm90.tma import TileLoader

_BYTES_PER_VALUE = 4 * 32  # one accumulator of each lane


class NarrowLoop:
    slabs = 1  # once the sums are traded
    registers = 0  # it never needs the producer's

    def __init__(self, cells: Cells, activations: TileLoader, memory: SharedMemory, warps: int) -> None:
        self.cells, self.activations, self.memory, self.warps = cells, activations, memory, warps
        self.team = activations.depth // CELL_DEPTH

    def releases(self, _: Cluster) -> int:
        """Every lane reads a stage, and releases it. Nothing is multicast."""
        return 32

    @cute.jit
    def run(
        self, warp: ConsumerWarp, state: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Callable[[], None]]
    ) -> cute.Tensor:
        """Returns the accumulators of the warp's own slab."""
        pipeline = warp.pipeline
        totals = self._accumulators()
        for _ in cutlass.range(k_tiles, unroll=1):
            pipeline.consumer_wait(state)
            self._multiply_stage(totals, warp, pipeline.stage(state))
            # TMA refills the stage through the async proxy, which an arrival alone does not order after our reads.
            cute.arch.fence_view_async_shared()
            pipeline.lane_release(state)
            state = pipeline.next(state)
        when_issued()
        return self._traded(totals, warp)

    def _accumulators(self) -> list[cute.Tensor]:
        return [accumulators(self.activations.rows) for _ in range(self.team)]

    def _teammate(self, warp: ConsumerWarp, distance: int) -> Int32:
        """The number of a warp, and so of its slab. Going by distance puts a warp's own slab in fixed registers."""
        return warp.number ^ distance

    def _multiply_stage(self, totals: list[cute.Tensor], warp: ConsumerWarp, stage: Int32) -> None:
        weights, activations = (warp.smem + offset for offset in self.memory.tiles)
        cell, size = warp.number & (self.team - 1), self.cells.layout.slab_bytes
        weights += (stage * self.team + cell) * self.warps * size
        slabs = [weights + self._teammate(warp, distance) * size for distance in range(self.team)]
        activations += stage * self.activations.stage_bytes + cell * (self.activations.stage_bytes // self.team)
        multiply_cell(self.cells, totals, slabs, partial(self._read, activations))

    def _read(self, cell: Int32, steps: range) -> list[list[Int32]]:
        """Half a cell's steps lie in one of TMA's boxes. A load takes eight rows of two steps."""
        lane, rows = cute.arch.lane_idx(), self.activations.rows
        box = steps[0] * STEP_DEPTH // self.activations.box_width
        by_step: list[list[Int32]] = [[] for _ in steps]
        for step in range(0, len(steps), 2):
            swizzled = (2 * step + (lane >> 3)) ^ (lane & 7)
            address = cell + (lane & 7) * LINE + swizzled * VECTOR
            for row in range(0, rows, 8):
                load = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {ptx.registers(0, 4)}"
                words = ptx.asm(f"{load}, [$4+{(box * rows + row) * LINE}];", address, results=[Int32] * 4)
                by_step[step] += words[:2]
                by_step[step + 1] += words[2:]
        return by_step

    def _traded(self, totals: list[cute.Tensor], warp: ConsumerWarp) -> cute.Tensor:
        """Each warp has a slot in shared memory for every teammate's sums, and adds them in a fixed order."""
        own, count = totals[0], cute.size(totals[0])
        if self.team == 1:
            return own

        def slot(owner: Int32, distance: int) -> Int32:
            number = owner * (self.team - 1) + distance - 1
            return warp.smem + self.memory.trades + number * count * _BYTES_PER_VALUE + cute.arch.lane_idx() * VECTOR

        meet = partial(ptx.asm, f"bar.sync $0, {32 * self.team};", 1 + warp.number // self.team)
        meet()  # the last tile's slots have been read
        for distance in range(1, self.team):
            for i in range(0, count, 4):
                words = [totals[distance][i + j].bitcast(Int32) for j in range(4)]
                ptx.store(slot(self._teammate(warp, distance), distance), words, VECTOR, i * _BYTES_PER_VALUE)
        meet()  # and this tile's written
        for distance in range(1, self.team):
            for i in range(0, count, 4):
                for j, word in enumerate(ptx.load(slot(warp.number, distance), VECTOR, i * _BYTES_PER_VALUE)):
                    own[i + j] += word.bitcast(Float32)
        return own
