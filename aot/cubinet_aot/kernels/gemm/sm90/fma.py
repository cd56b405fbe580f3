"""The Hopper main loop for float32 at full precision, which has no tensor-core instruction.

In WGMMA's layout a thread has only 2 rows, and would spend its time reading shared memory. So four lanes pool their
rows and divide K between them: each sums a quarter of the products for 8 rows, and they trade sums at the end.
Every tile divides K alike, so all give the same bits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.families.units import LINE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.epilogue.fragment import assign
from cubinet_aot.kernels.gemm.operands import Sides
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, ConsumerWarp
from cubinet_aot.kernels.gemm.sm90.tma import TileLoader

_ROWS = (0, 1, 2, 3, 8, 9, 10, 11)  # a thread's, from its first
_STEP = 16  # of K: one 16-byte read for each of the four lanes
_K_LANE_BITS = (8, 16)  # the bits of a lane's number that tell the four apart


class _Spot(NamedTuple):
    """An element of an operand's tile."""

    row: Int32 | int
    k: Int32 | int


def _swizzled(loader: TileLoader, spot: _Spot) -> Int32 | int:
    """Its offset in a stage, as TMA laid it out: in boxes of 32 elements across."""
    line, along = (spot.row, spot.k) if loader.k_major else (spot.k, spot.row)
    line_start = ((along >> 5) * loader.box_height + line) * LINE
    return line_start + ((along & 31) * 4 ^ (line & 7) * 16)


def _read(loader: TileLoader, stage: Int32, own: _Spot, ahead: _Spot) -> list[Float32]:
    """Four elements along a line. The lane's `own` spot and `ahead` of it share no bits, so they swizzle apart."""
    own_offset = _swizzled(loader, own)
    lines_ahead, swizzle = divmod(_swizzled(loader, ahead), LINE)
    words = ptx.load(stage + (own_offset ^ swizzle), 16, lines_ahead * LINE)
    return [word.bitcast(Float32) for word in words]


def _read_rows(loader: TileLoader, stage: Int32, own: _Spot, k: int) -> list[Sequence[Float32]]:
    """Four of K for each of the thread's rows."""
    if loader.k_major:
        return [_read(loader, stage, own, _Spot(row, k)) for row in _ROWS]
    # A read gives four rows at one K, so four reads are transposed.
    rows: list[Sequence[Float32]] = []
    for first in _ROWS[::4]:
        by_k = [_read(loader, stage, own, _Spot(first, k + i)) for i in range(4)]
        rows += zip(*by_k, strict=True)
    return rows


class FmaLoop:
    """Each warp has 16 rows of the left operand, and all of the right, which is K-major."""

    slabs = 1

    def __init__(self, loaders: Sides[TileLoader], memory: SharedMemory) -> None:
        self.loaders, self.memory = loaders, memory
        # A thread's, from its first: two neighbours in each block of eight.
        self.columns = [block + neighbour for block in range(0, loaders.right.rows, 8) for neighbour in range(2)]
        self.registers = len(_ROWS) * len(self.columns)

    def releases(self, _: Cluster) -> int:
        """Every lane reads a stage, and releases it. Nothing is multicast."""
        return 32

    @cute.jit
    def run(
        self, warp: ConsumerWarp, state: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Callable[[], None]]
    ) -> cute.Tensor:
        """Returns the accumulators, in WGMMA's layout."""
        pipeline = warp.pipeline
        sums = cute.make_rmem_tensor((len(_ROWS), len(self.columns)), Float32)
        sums.fill(0)
        for _ in cutlass.range(k_tiles, unroll=1):
            pipeline.consumer_wait(state)
            self._add_stage(sums, warp, pipeline.stage(state))
            # TMA refills the stage through the async proxy, which an arrival alone does not order after our reads.
            cute.arch.fence_view_async_shared()
            pipeline.lane_release(state)
            state = pipeline.next(state)
        when_issued()
        return self._traded(sums)

    def _add_stage(self, sums: cute.Tensor, warp: ConsumerWarp, stage: Int32) -> None:
        left, right = self.loaders
        left_stage, right_stage = (
            warp.smem + offset + stage * loader.stage_bytes
            for loader, offset in zip(self.loaders, self.memory.tiles, strict=True)
        )
        # Close lanes share addresses, which shared memory serves twice as fast.
        lane = cute.arch.lane_idx()
        own_row = (lane & 2) * 2
        own_column = (lane & 1) * 2 + (lane & 4)
        own_k = (lane >> 3) * 4
        in_left, in_right = _Spot(warp.number * 16 + own_row, own_k), _Spot(own_column, own_k)
        for k in range(0, left.depth, _STEP):
            rows = _read_rows(left, left_stage, in_left, k)
            for j, ahead in enumerate(self.columns):
                column = _read(right, right_stage, in_right, _Spot(ahead, k))
                for deep, i in itertools.product(range(4), range(len(rows))):
                    sums[i, j] = ptx.fma(rows[i][deep], column[deep], sums[i, j])

    def _traded(self, sums: cute.Tensor) -> cute.Tensor:
        """Each of the four lanes ends with the whole sums of one row in four, and hands them to WGMMA's lane."""
        lane = cute.arch.lane_idx()
        # In WGMMA's order, with four rows in the place of each of its values.
        order = itertools.product(range(0, len(self.columns), 2), range(2), range(2), range(4))
        values = [sums[4 * half + row, block + neighbour] for block, half, neighbour, row in order]
        # Of each two rows a lane keeps one, and gives its partner the other. Twice leaves one row in four.
        for bit in _K_LANE_BITS:
            keeps_odd = (lane & bit) != 0
            halved = []
            for even, odd in zip(values[::2], values[1::2], strict=True):
                kept = ptx.select(keeps_odd, odd, even)
                given = ptx.select(keeps_odd, even, odd)
                halved.append(kept + cute.arch.shuffle_sync_bfly(given, bit))
            values = halved
        holder = (lane & 1) + (lane & 14) * 2 + (lane >> 4) * 2  # the lane that has what WGMMA would give this one
        accumulators = cute.make_rmem_tensor(len(values), Float32)
        assign(accumulators, [cute.arch.shuffle_sync(value, holder) for value in values])
        return accumulators
