"""The order in which clusters take output tiles."""

from typing import NamedTuple

import cutlass
from cutlass import Int32

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import Divisor


class TileOrder(NamedTuple):
    """Sweeps along Q in bands of a few tile rows, so that tiles in flight share their operands in L2.

    Every other band runs backwards, and so starts on what the last one left in the cache.
    """

    count: Int32
    q_tiles: Int32
    full_bands: Int32
    per_batch: Divisor
    per_band: Divisor
    band: Divisor
    last_band: Divisor

    @staticmethod
    def of(batches: Int32, p_tiles: Int32, q_tiles: Int32, band: Int32) -> "TileOrder":
        """On the host. No count may be zero."""
        band = cutlass.min(band, p_tiles)
        divisors = (p_tiles * q_tiles, band * q_tiles, band, cutlass.max(p_tiles % band, 1))
        return TileOrder(batches * p_tiles * q_tiles, q_tiles, p_tiles // band, *map(Divisor.of, divisors))

    def locate(self, index: Int32) -> tuple[Int32, Int32, Int32]:
        """The (batch, P, Q) tile coordinates of the tile that comes at `index`."""
        batch, index = self.per_batch.divmod(index)
        band, index = self.per_band.divmod(index)
        is_full = band < self.full_bands
        q, p = Divisor(*(ptx.select(is_full, *pair) for pair in zip(self.band, self.last_band, strict=True))).divmod(
            index
        )
        return batch, band * self.band.value + p, ptx.select(band & 1 == 0, q, self.q_tiles - 1 - q)
