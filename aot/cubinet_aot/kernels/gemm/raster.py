"""The order in which output tiles are taken."""

from typing import NamedTuple

import cutlass
from cutlass import Int32

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import Divisor


class Raster(NamedTuple):
    """Sweeps along Q in raster groups of a few tile rows, so that tiles in flight share their operands in L2.

    Every other raster group runs backwards, and so starts on what the last one left in the cache.
    """

    count: Int32  # of all tiles
    q_tiles: Int32
    full_raster_groups: Int32  # in a batch; a shorter one may follow
    tiles_per_batch: Divisor
    tiles_per_raster_group: Divisor
    height: Divisor  # of a full raster group, in tiles
    last_height: Divisor

    @staticmethod
    def of(batches: Int32, p_tiles: Int32, q_tiles: Int32, height: Int32) -> "Raster":
        """On the host. No count may be zero."""
        height = cutlass.min(height, p_tiles)
        divisors = (p_tiles * q_tiles, height * q_tiles, height, cutlass.max(p_tiles % height, 1))
        return Raster(batches * p_tiles * q_tiles, q_tiles, p_tiles // height, *map(Divisor.of, divisors))

    def locate(self, index: Int32) -> tuple[Int32, Int32, Int32]:
        """The (batch, P, Q) tile coordinates of the tile that comes at `index`."""
        batch, index = self.tiles_per_batch.divmod(index)
        raster_group, index = self.tiles_per_raster_group.divmod(index)
        is_full = raster_group < self.full_raster_groups
        height = Divisor(
            ptx.select(is_full, self.height.value, self.last_height.value),
            ptx.select(is_full, self.height.reciprocal, self.last_height.reciprocal),
        )
        q, row = height.divmod(index)
        p = raster_group * self.height.value + row
        runs_forwards = raster_group & 1 == 0
        return batch, p, ptx.select(runs_forwards, q, self.q_tiles - 1 - q)
