"""Transposes in vectors, wherever the rows of either side start.

A sector that two stores each fill in part costs far more than a whole one. So each row of the destination is
cut at its own sector boundaries: a tile reads one sector's worth of rows early, and each row takes what it needs.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import SECTOR, Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import log2
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.copy.axes import locate
from cubinet_aot.kernels.copy.base import Ends
from cubinet_aot.kernels.copy.transpose import Corner, Piece, Tiles, TransposeCopy

_LANES = 8  # along each row of the destination


class ShearCopy(TransposeCopy):
    def __init__(self, variant: Variant) -> None:
        self.halo = SECTOR // ITEMSIZE[variant.operands["out"].dtype]
        self.vectors_per_piece = 1 if variant.operands["src"].alignment == 16 else 2
        super().__init__(variant)

    def _move(self, pieces: list[Piece], ends: Ends, tiles: Tiles) -> None:
        if self.vectors_per_piece == 1:
            super()._move(pieces, ends, tiles)
            return
        width, first = self.x_width, tiles.x.axes[0]
        # An unaligned load reads two vectors, so the source's last pieces go by elements; so do those cut by padding.
        last = ends.source + tiles.source_span - 2 * width * self.source_size
        is_padded = first.source_extent < first.extent
        is_plain = [(piece.address <= last) & ~(is_padded & (piece.left < width)) for piece in pieces]
        loaded = [
            self.load_unaligned(each.address, each.exists & ok) for each, ok in zip(pieces, is_plain, strict=True)
        ]
        self._place(pieces, loaded, ends)
        for piece, ok in zip(pieces, is_plain, strict=True):
            self._move_elements(piece, piece.exists & ~ok, ends)

    @cute.jit
    def _move_elements(self, piece: Piece, when: Boolean, ends: Ends) -> None:
        """At the end of the source's memory, and where padding begins."""
        if when:
            for i in cutlass.range(self.x_width, unroll=1):
                words = ptx.load(piece.address + Int64(i * self.source_size), self.source_size, when=i < piece.left)
                words = self.padded(self.converted(words, 1), i < piece.left, ends)
                ptx.store(piece.place + i * self.target_size, words, self.target_size)

    def _write(self, target: Int64, corner: Corner, tiles: Tiles, shared: Int32) -> None:
        thread, width, size = cute.arch.thread_idx()[0], self.y_width, self.target_size
        strip, own = thread & (_LANES - 1), Int32(cutlass.Uint32(thread) // _LANES)
        # A warp's four rows lie a word apart, so that each has its own banks however it is sheared.
        apart = max(1, 4 // size)
        own = (own & 3) * apart + ((own >> 2) & (apart - 1)) + (own & -4 * apart)
        xs = [own + x for x in range(0, self.tile_x, self.threads // _LANES)]
        x_end, y_end = Int32(tiles.x.size) - corner.x, Int32(tiles.y.size)
        for x, column in zip(xs, locate(tiles.x, [corner.x + x for x in xs]), strict=True):
            address = target + column.target
            # Move this row's vectors back to its last sector boundary.
            y = strip * width - ((Int32(address) >> log2(size)) & (self.halo - 1))
            # A vector then straddles two strips: it skips some rows of the first, and ends in the second.
            first_strip, skipped = (y + self.halo) >> log2(width), y & (width - 1)
            bases = [shared + self._offset(x, first_strip + i) + (skipped - i * width) * self.pitch for i in (0, 1)]
            places = [ptx.select(skipped < width - i, *bases) for i in range(width)]
            for top in range(0, self.tile_y, _LANES * width):
                elements = [ptx.load(place, size, (top + i) * self.pitch) for i, place in enumerate(places)]
                first = corner.y + top + y
                words = join([word for each in elements for word in each], size)
                self._store(address + Int64(first) * size, words, -first, ptx.select(x < x_end, y_end - first, 0))

    @cute.jit
    def _store(self, address: Int64, words: list[Int32], start: Int32, end: Int32) -> None:
        """Those of a vector's elements that lie from `start` to `end`."""
        width = self.y_width
        if (start <= 0) & (end >= width):
            ptx.store(address, words, 16)
        elif (start < width) & (end > 0):
            self.store_part(address, words, width, start, end)
