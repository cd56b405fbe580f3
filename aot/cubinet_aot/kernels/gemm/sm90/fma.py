"""The Hopper main loop for float32 at full precision, which has no tensor-core instruction.

In WGMMA's layout a thread has only 2 rows, and would spend its time reading shared memory. So four lanes pool their
rows and deal out K between them: each sums a quarter of the products for 8 rows, and they trade sums at the end.
Every tile deals K alike, so all give the same bits.
"""

import itertools
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.epilogue.fragment import assign
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, Reader
from cubinet_aot.kernels.gemm.tma import LINE, TileLoader

_ROWS = (0, 1, 2, 3, 8, 9, 10, 11)  # a thread's, from its first
_STEP = 16  # of K: one 16-byte read for each of the four lanes


def _place() -> tuple[Int32, Int32, Int32]:
    """A lane's first row, column and K. Close lanes share addresses, which shared memory serves twice as fast."""
    lane = cute.arch.lane_idx()
    return (lane & 2) * 2, (lane & 1) * 2 + (lane & 4), (lane >> 3) * 4


def _read(loader: TileLoader, tile: Int32, own: tuple[Int32, Int32], ahead: tuple[int, int]) -> list[Float32]:
    """Four elements along a line. The lane's `own` (row, K) and `ahead` of it share no bits, so they swizzle apart."""
    offsets = []
    for row, k in (own, ahead):
        line, along = (row, k) if loader.k_major else (k, row)
        offsets.append(((along >> 5) * loader.height + line) * LINE + ((along & 31) * 4 ^ (line & 7) * 16))
    lines, swizzle = divmod(offsets[1], LINE)
    return [word.bitcast(Float32) for word in ptx.load(tile + (offsets[0] ^ swizzle), 16, lines * LINE)]


class FmaLoop:
    """Each warp has 16 rows of the left operand, and all of the right, which is K-major."""

    slabs = 1

    def __init__(self, loaders: tuple[TileLoader, TileLoader], memory: SharedMemory) -> None:
        self.loaders, self.tiles = loaders, memory.tiles
        self.columns = [block + side for block in range(0, loaders[1].rows, 8) for side in range(2)]
        self.registers = len(_ROWS) * len(self.columns)

    def releases(self, _: Cluster) -> int:
        """Every lane reads a stage, and releases it."""
        return 32

    @cute.jit
    def run(self, reader: Reader, position: Int32, k_tiles: Int32, when_issued: cutlass.Constexpr[Any]) -> cute.Tensor:
        """Returns the accumulators, in WGMMA's layout."""
        ring, sums = reader.ring, cute.make_rmem_tensor((len(_ROWS), len(self.columns)), Float32)
        sums.fill(0)
        for _ in cutlass.range(k_tiles, unroll=1):
            ring.wait_until_filled(position)
            self._add_stage(sums, reader, ring.stage(position))
            # TMA refills the stage through the async proxy, which an arrival alone does not order after our reads.
            cute.arch.fence_view_async_shared()
            ring.release_own(position)
            position = ring.next(position)
        when_issued()
        return self._traded(sums)

    def _add_stage(self, sums: cute.Tensor, reader: Reader, stage: Int32) -> None:
        left, right = self.loaders
        tiles = [reader.base + at + stage * each.bytes for at, each in zip(self.tiles, self.loaders, strict=True)]
        own_row, own_column, own_k = _place()
        corner = reader.member * 16 + own_row, own_k
        for k in range(0, left.depth, _STEP):
            if left.k_major:
                rows = [_read(left, tiles[0], corner, (row, k)) for row in _ROWS]
            else:
                fours = [[_read(left, tiles[0], corner, (row, k + i)) for i in range(4)] for row in _ROWS[::4]]
                rows = [[*row] for four in fours for row in zip(*four, strict=True)]
            for j, ahead in enumerate(self.columns):
                column = _read(right, tiles[1], (own_column, own_k), (ahead, k))
                for deep, i in itertools.product(range(4), range(len(rows))):
                    sums[i, j] = ptx.compute("fma.rn.f32", Float32, rows[i][deep], column[deep], sums[i, j])

    def _traded(self, sums: cute.Tensor) -> cute.Tensor:
        """Each of the four lanes ends with the whole sums of one row in four, and hands them to WGMMA's lane."""
        lane, blocks = cute.arch.lane_idx(), range(0, len(self.columns), 2)
        values = [sums[4 * half + i, j + side] for j in blocks for half in (0, 1) for side in (0, 1) for i in range(4)]
        for bit in (8, 16):
            is_upper, pairs = (lane & bit) != 0, zip(values[::2], values[1::2], strict=True)
            values = [
                ptx.select(is_upper, odd, even) + cute.arch.shuffle_sync_bfly(ptx.select(is_upper, even, odd), bit)
                for even, odd in pairs
            ]
        source = (lane & 1) + (lane & 14) * 2 + (lane >> 4) * 2
        accumulators = cute.make_rmem_tensor(len(values), Float32)
        assign(accumulators, [cute.arch.shuffle_sync(value, source) for value in values])
        return accumulators
