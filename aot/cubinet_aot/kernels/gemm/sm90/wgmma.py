"""The Hopper main loop on the tensor cores: multiplies the stages of one tile as they arrive."""

import itertools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cubinet.format.schema import SCALE_BLOCK, Variant
from cubinet_aot.families.hopper_memory import SharedMemory, promotes
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm.sm90.block_scales import BlockScales
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, Reader
from cubinet_aot.kernels.gemm.tma import TileLoader

_INSTRUCTIONS_PER_BLOCK = SCALE_BLOCK // 32


class _TF32(warpgroup.MmaF16BF16Op):
    """The compiler has this instruction, but the DSL has no class for it."""

    def _verify(self) -> None:
        """The base class would insist on 16-bit types."""


class MainLoop:
    def __init__(
        self, variant: Variant, loaders: tuple[TileLoader, TileLoader], warps: int, scales: BlockScales | None
    ) -> None:
        self.loaders, self.warps, self.scales, self.memory = loaders, warps, scales, SharedMemory(variant)
        self.accumulator, self.promotes = TYPES[str(variant.accumulator)], promotes(variant)
        self.slabs = loaders[0].rows // (16 * warps)
        self.registers = (self.slabs + self.promotes) * loaders[1].rows // 2

    def releases(self, cluster: Cluster) -> Int32:
        """How often a warp releases a stage: once for each sharer, and once for each lane that reads scales."""
        return cluster.sharers + 32 * bool(self.scales)

    def _mma(self) -> cute.TiledMma:
        left, right = self.loaders
        types, modes = (left.element, right.element), (left.major_mode, right.major_mode)
        groups = self.warps // 4, 1, 1
        if left.element is cutlass.TFloat32:
            operation = _TF32(left.element, Float32, (64, right.rows, 8), warpgroup.OperandSource.SMEM, *modes)
            return cute.make_tiled_mma(cute.make_mma_atom(operation), groups)
        return make_trivial_tiled_mma(*types, *modes, self.accumulator, groups, (64, right.rows))

    def _registers(self, slabs: int) -> cute.Tensor:
        shape = self._mma().partition_shape_C((slabs * 16 * self.warps, self.loaders[1].rows))
        return cute.make_rmem_tensor(shape, self.accumulator)

    def _descriptors(self, reader: Reader) -> tuple[cute.Tensor, cute.Tensor]:
        """Both operands' stages, each as (instruction, slab, K step, stage)."""
        mma, stages = self._mma(), reader.ring.stages
        mine = mma.get_slice((reader.member >> 2) * 128)
        left, right = (
            loader.tiles(reader.base + at, stages) for loader, at in zip(self.loaders, self.memory.tiles, strict=True)
        )
        return mma.make_fragment_A(mine.partition_A(left)), mma.make_fragment_B(mine.partition_B(right))

    def _issue(self, sums: cute.Tensor, left: cute.Tensor, right: cute.Tensor, steps: range, add: Any) -> None:
        """Start these K steps. Unless `add`, the first overwrites the sums."""
        mma = self._mma()
        warpgroup.fence()
        for k in steps:
            mma.set(warpgroup.Field.ACCUMULATE, add if k == steps[0] else True)
            cute.gemm(mma, sums, left[None, None, k], right[None, None, k], sums)
        warpgroup.commit_group()

    def run(self, reader: Reader, position: Int32, k_tiles: Int32, when_issued: Callable[[], None]) -> cute.Tensor:
        """Returns the accumulators. `when_issued` is called once the tensor cores have all of the tile's work."""
        return (self._run_promoting if self.promotes else self._run_plain)(reader, position, k_tiles, when_issued)

    @cute.jit
    def _run_plain(
        self, reader: Reader, position: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Any]
    ) -> cute.Tensor:
        """One stage's instructions are always in flight, so a stage is released one step late."""
        (left, right), ring, sums = self._descriptors(reader), reader.ring, self._registers(self.slabs)
        steps, previous = range(cute.size(left, mode=[2])), position
        for step in cutlass.range(k_tiles, unroll=1):
            ring.wait_until_filled(position)
            stage = (None, None, None, ring.stage(position))
            self._issue(sums, left[stage], right[stage], steps, step > 0)
            warpgroup.wait_group(1)
            ring.release(previous, reader.peer, reader.releases & (step > 0))
            previous, position = position, ring.next(position)
        when_issued()
        warpgroup.wait_group(0)
        ring.release(previous, reader.peer, reader.releases)
        return self._widened(sums)

    def _widened(self, sums: cute.Tensor) -> cute.Tensor:
        if self.accumulator.width == 32:
            return sums
        wide = cute.make_rmem_tensor(sums.shape, Float32)
        wide.store(sums.load().to(Float32))
        return wide

    @cute.jit
    def _run_promoting(
        self, reader: Reader, position: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Any]
    ) -> cute.Tensor:
        """The FP8 accumulator drops low bits, so every 128 of K it is added to one in float32."""
        descriptors, ring, totals = self._descriptors(reader), reader.ring, self._registers(self.slabs)
        totals.fill(0)
        ring.wait_until_filled(position)
        for step in cutlass.range(k_tiles, unroll=1):
            following = ptx.select(step + 1 < k_tiles, ring.next(position), position)
            self._promote_stage(totals, *descriptors, reader, position, following)
            position = following
        when_issued()
        return totals

    def _promote_stage(
        self,
        totals: cute.Tensor,
        left: cute.Tensor,
        right: cute.Tensor,
        reader: Reader,
        position: Int32,
        following: Int32,
    ) -> None:
        """Reads scales and waits for the following stage under the instructions, so only the sums come between two."""
        ring, stage, sums = reader.ring, reader.ring.stage(position), self._registers(1)
        blocks, count = cute.size(left, mode=[2]) // _INSTRUCTIONS_PER_BLOCK, cute.size(sums)
        for block, slab in itertools.product(range(blocks), range(self.slabs)):
            one_slab = left[None, slab, None, stage]
            one_slab = cute.make_tensor(
                one_slab.iterator, cute.select(cute.append(one_slab.layout, cute.make_layout(1)), [0, 2, 1])
            )
            steps = range(block * _INSTRUCTIONS_PER_BLOCK, (block + 1) * _INSTRUCTIONS_PER_BLOCK)
            self._issue(sums, one_slab, right[None, None, None, stage], steps, False)
            factors, is_last = None, (block, slab) == (blocks - 1, self.slabs - 1)
            if self.scales:
                scales = reader.base + self.memory.scales + stage * self.scales.stage_bytes
                factors = self.scales.factors(scales, block, (slab * self.warps + reader.member) * 16, count)
            if is_last:
                ring.wait_until_filled(following)
            warpgroup.wait_group(0)
            if is_last:
                ring.release(position, reader.peer, reader.releases)
                if self.scales:
                    ring.release_own(position)  # each lane has read scales
            for i in range(count):
                total = totals[slab * count + i]
                total = ptx.compute("fma.rn.f32", Float32, sums[i], factors[i], total) if factors else total + sums[i]
                totals[slab * count + i] = total
