"""The Hopper main loop for packed weights and many rows. WGMMA takes the weights from registers.

A stage is one cell. While the instructions of one half run, the warp widens the next half into a second set of
registers. Where groups have scales, each group's sums are scaled and added to the totals as soon as they are ready.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cubinet.format.weights.layout import PANEL_ROWS, STEP_DEPTH
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.epilogue.fragment import assign
from cubinet_aot.kernels.gemm.packed.cells import STEPS_PER_HALF, Cells, Stretch, add_scaled
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, ConsumerWarp
from cubinet_aot.kernels.gemm.sm90.tma import TileLoader


class _Registers(NamedTuple):
    totals: cute.Tensor
    first_half: cute.Tensor  # widened weights
    second_half: cute.Tensor


class WideLoop:
    slabs = 1

    def __init__(self, cells: Cells, activations: TileLoader, memory: SharedMemory, warps: int) -> None:
        self.cells, self.activations, self.memory, self.warps = cells, activations, memory, warps
        self.registers = (1 + cells.layout.scales_groups) * activations.rows // 2

    def releases(self, cluster: Cluster) -> Int32:
        """That warp of each block that shares the activations, and each lane that has read weights."""
        return cluster.multicast_blocks + 32

    @cute.jit
    def run(
        self, warp: ConsumerWarp, state: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Callable[[], None]]
    ) -> cute.Tensor:
        """Returns the accumulators."""
        pipeline, activations = warp.pipeline, self._descriptors(warp)
        registers = _Registers(self._accumulators(), self._weights(), self._weights())
        registers.totals.fill(0)
        pipeline.consumer_wait(state)
        _fill(registers.first_half, self.cells.widen(self.cells.read(self._slab(warp, state), 0)))
        for k_tile in cutlass.range(k_tiles, unroll=1):
            # Each stage widens the start of the following one. The last takes its own again, and drops it.
            following = ptx.select(k_tile + 1 < k_tiles, pipeline.next(state), state)
            self._multiply_stage(registers, activations, warp, state, following)
            state = following
        when_issued()
        return registers.totals

    def _multiply_stage(
        self, registers: _Registers, activations: cute.Tensor, warp: ConsumerWarp, state: Int32, following: Int32
    ) -> None:
        cells, pipeline, slab = self.cells, warp.pipeline, self._slab(warp, state)
        activations = activations[None, None, None, pipeline.stage(state)]
        sums = self._accumulators() if cells.layout.scales_groups else registers.totals
        halves = registers.first_half, registers.second_half
        for half in range(2):
            *earlier, last = cells.stretches(half)
            for stretch in earlier:
                self._issue(sums, halves[half], activations, half, stretch)
                scales = cells.group_scales(slab, stretch.group)
                warpgroup.wait_group(0)
                add_scaled(registers.totals, sums, scales)

            if half == 0:
                stored = cells.read(slab, 1)
            self._issue(sums, halves[half], activations, half, last)
            # While those run, widen the next half. The instructions that read its registers must have ended.
            scales = cells.group_scales(slab, last.group) if last.ends_group else []
            if half == 1:
                pipeline.consumer_wait(following)
                stored = cells.read(self._slab(warp, following), 0)
                warpgroup.wait_group(1)
            _fill(halves[1 - half], cells.widen(stored))

            if half == 1:
                # TMA refills the stage through the async proxy, which an arrival alone does not order after our reads.
                cute.arch.fence_view_async_shared()
                pipeline.lane_release(state)
                # It passes at once. Without its branch, the assembler would put off the widening until after the wait.
                pipeline.consumer_wait(following)
                warpgroup.wait_group(0)
                pipeline.consumer_release(state, warp.peer, warp.tells_peer)
            elif last.ends_group:
                warpgroup.wait_group(0)
            if last.ends_group:
                add_scaled(registers.totals, sums, scales)

    def _issue(
        self, sums: cute.Tensor, weights: cute.Tensor, activations: cute.Tensor, half: int, stretch: Stretch
    ) -> None:
        """As one group to wait for. A group's first instruction overwrites the sums."""
        mma = self._mma()
        warpgroup.fence()  # WGMMA must not overtake the writes of the weights, or the reads of the sums
        for step in stretch.steps:
            mma.set(warpgroup.Field.ACCUMULATE, not (stretch.starts_group and step == stretch.steps[0]))
            cute.gemm(mma, sums, weights[None, None, step], activations[None, None, half * STEPS_PER_HALF + step], sums)
        warpgroup.commit_group()

    def _slab(self, warp: ConsumerWarp, state: Int32) -> Int32:
        """The address of this warp's weights in a stage."""
        size, (start, _) = self.cells.layout.slab_bytes, self.memory.tiles
        return warp.smem + start + warp.number * size + warp.pipeline.stage(state) * (self.warps * size)

    def _mma(self) -> cute.TiledMma:
        """Of one warpgroup: they differ only in what their registers hold."""
        element, along_k = self.activations.element, OperandMajorMode.K
        shape, source = (PANEL_ROWS, self.activations.rows), warpgroup.OperandSource.RMEM
        return make_trivial_tiled_mma(element, element, along_k, along_k, Float32, (1, 1, 1), shape, source)

    def _accumulators(self) -> cute.Tensor:
        return cute.make_rmem_tensor(self._mma().partition_shape_C((PANEL_ROWS, self.activations.rows)), Float32)

    def _weights(self) -> cute.Tensor:
        shape = self._mma().partition_shape_A((PANEL_ROWS, STEPS_PER_HALF * STEP_DEPTH))
        return cute.make_rmem_tensor(shape, self.activations.element)

    def _descriptors(self, warp: ConsumerWarp) -> cute.Tensor:
        """How WGMMA names the activations, as (instruction, 1, K step, stage)."""
        mma, (_, start) = self._mma(), self.memory.tiles
        tiles = self.activations.tiles(warp.smem + start, warp.pipeline.stages)
        return mma.make_fragment_B(mma.get_slice(0).partition_B(tiles))


def _fill(weights: cute.Tensor, words: list[Int32]) -> None:
    assign(cute.recast_tensor(weights, Int32), words)
