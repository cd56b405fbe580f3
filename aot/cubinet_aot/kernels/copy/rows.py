"""Copies along the destination's innermost axis, a vector or an element at a time.

Vectors are aligned in the destination, wherever its rows start. The source is read in vectors
where it is contiguous, and gathered by elements where it is not.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import Axis, Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import Divisor
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.copy.axes import Axes, Index, Spot, locate, split
from cubinet_aot.kernels.copy.base import Copy, Ends, Integers

_INT32_PIECES = 2**31 - 2**16  # below this, an index fits 32 bits even in the last block's overhang


class Rows(NamedTuple):
    inner: Axis
    pieces: Int64  # in each row
    divisor: Divisor  # by `pieces`
    outer: Axes
    count: Int64  # of all pieces


class Piece(NamedTuple):
    """Elements `start` to `end` of it exist in the destination, and `start` to `source_end` in the source.

    The ends count as far as the next piece.
    """

    source: Int64
    target: Int64
    start: Int32
    end: Int32
    source_end: Int32


class RowCopy(Copy):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.width = self.vector if variant.design.schedule == "rows" else 1
        (elements,) = variant.design.tile
        self.unroll = elements // (self.threads * self.width)  # pieces for each thread

    def decode(self, integers: Integers) -> tuple[Int64, Rows]:
        (pieces,) = integers["pieces"]
        inner, outer = Axis(*integers["inner"]), Axes.decode(integers["outer"])
        count, per_block = pieces * outer.size, self.threads * self.unroll
        blocks = (count + per_block - 1) // per_block
        return blocks, Rows(inner, pieces, Divisor.of(pieces), outer, count)

    @cute.kernel
    def kernel(self, ends: Ends, rows: Rows) -> None:
        thread, block, step = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], self.threads * self.unroll
        if rows.count < _INT32_PIECES:
            self._copy([block * step + thread + i * self.threads for i in range(self.unroll)], ends, rows)
        else:
            for i in cutlass.range(self.unroll, unroll=1):
                self._copy([Int64(block) * step + Int64(thread + i * self.threads)], ends, rows)

    def _copy(self, indices: list[Index], ends: Ends, rows: Rows) -> None:
        pieces, width = self._pieces(indices, ends, rows), self.width
        ptx.wait_for_previous_kernel(self.variant.arch)
        size, stride = width * self.source_size, rows.inner.source_stride
        # Pieces that one plain load can take are all asked for before any is stored.
        whole = [piece.source_end >= width for piece in pieces]
        if width > 1:
            whole = [
                full & (piece.start == 0) & (stride == self.source_size) & (Int32(piece.source) & (size - 1) == 0)
                for full, piece in zip(whole, pieces, strict=True)
            ]
        loaded = [ptx.load(piece.source, size, when=ok) for piece, ok in zip(pieces, whole, strict=True)]
        for piece, ok, words in zip(pieces, whole, loaded, strict=True):
            if width == 1:
                words = self.padded(self.converted(words, 1), ok, ends)
                ptx.store(piece.target, words, self.target_size, when=piece.end > 0)
            else:
                self._finish(piece, ok, words, stride, ends)

    def _pieces(self, indices: list[Index], ends: Ends, rows: Rows) -> list[Piece]:
        parts = [split(index, rows.pieces, rows.divisor) for index in indices]
        spots = locate(rows.outer, [row for row, _ in parts])
        return [
            self._piece(index, number, spot, ends, rows)
            for index, (_, number), spot in zip(indices, parts, spots, strict=True)
        ]

    def _piece(self, index: Index, number: Index, row: Spot, ends: Ends, rows: Rows) -> Piece:
        """The one at `index` among all, and at `number` in its row."""
        inner, width = rows.inner, self.width
        source, target = ends.source + row.source, ends.target + row.target
        exists = index < type(index)(rows.count)
        if width == 1:
            first, start, end = Int64(number), Int32(0), Int32(1)
            source_end = Int32(number < type(number)(inner.source_extent))
            target_stride = inner.target_stride
        else:
            # Pieces are aligned in the destination, so a row's first may start before the row does.
            first = Int64(number) * width
            misalignment = Int32(target) & (width * self.target_size - 1)
            first -= Int64(misalignment // self.target_size)
            start = Int32(cutlass.max(-first, 0))
            end, source_end = (
                Int32(cutlass.max(cutlass.min(length - first, 2 * width), 0))
                for length in (inner.extent, inner.source_extent)
            )
            target_stride = self.target_size
        end = ptx.select(exists, end, 0)
        source_end = ptx.select(exists & (row.present != 0), source_end, 0)
        return Piece(source + first * inner.source_stride, target + first * target_stride, start, end, source_end)

    @cute.jit
    def _finish(self, piece: Piece, is_loaded: Boolean, words: list[Int32], stride: Int64, ends: Ends) -> None:
        """Store a piece, after reading it in the best way that it allows."""
        width, size = self.width, self.target_size
        if is_loaded:
            ptx.store(piece.target, self.converted(words, width), width * size)
        elif (piece.start == 0) & (piece.source_end == 2 * width) & (stride == self.source_size):
            # Unaligned, with another whole piece after it, so the read stays inside the row.
            ptx.store(piece.target, self.converted(self.load_unaligned(piece.source), width), width * size)
        elif (piece.start == 0) & (piece.source_end >= width):
            # Whole, but strided or last in its row.
            gathered = [word for i in range(width) for word in ptx.load(piece.source + stride * i, self.source_size)]
            ptx.store(piece.target, self.converted(join(gathered, self.source_size), width), width * size)
        elif piece.end > piece.start:
            self._finish_ragged(piece, stride, ends)

    def _finish_ragged(self, piece: Piece, stride: Int64, ends: Ends) -> None:
        """At the ends of a row, and where there is padding."""
        width, size = self.width, self.target_size
        present = [(piece.start <= i) & (piece.source_end > i) for i in range(width)]
        loaded = [ptx.load(piece.source + stride * i, self.source_size, when=present[i]) for i in range(width)]
        elements = [self.padded(self.converted(words, 1), ok, ends) for words, ok in zip(loaded, present, strict=True)]
        is_whole = (piece.start == 0) & (piece.end >= width)
        vector = join([word for words in elements for word in words], size)
        ptx.store(piece.target, vector, width * size, when=is_whole)
        self.store_part(piece.target, vector, width, ptx.select(is_whole, width, piece.start), piece.end)
