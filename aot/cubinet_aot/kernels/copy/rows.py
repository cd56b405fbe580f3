"""Copies along the destination's innermost axis, a vector or an element at a time.

Vectors are aligned in the destination, wherever its rows start. The source is read in vectors
where it is contiguous, and gathered by elements where it is not.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import MAX_RANK, Axis, Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import Divisor
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.copy.axes import Axes, locate, split
from cubinet_aot.kernels.copy.base import Copy, Ends


class Rows(NamedTuple):
    inner: Axis
    pieces: Int64  # in each row
    divisor: Divisor
    outer: Axes
    count: Int64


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
    integers = 1 + len(Axis._fields) + Axes.integers(MAX_RANK - 1)

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.width = self.vector if variant.design.schedule == "rows" else 1
        self.unroll = variant.design.tile[0] // (self.threads * self.width)

    def arguments(self, integers: list[Int64]) -> tuple[Int64, tuple[Any, ...]]:
        pieces, inner = integers.pop(0), Axis(*(integers.pop(0) for _ in Axis._fields))
        outer = Axes.decode(integers, MAX_RANK - 1)
        count, step = pieces * outer.size, self.threads * self.unroll
        return (count + step - 1) // step, (Rows(inner, pieces, Divisor.of(pieces), outer, count),)

    @cute.kernel
    def kernel(self, ends: Ends, rows: Rows) -> None:
        thread, block, step = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], self.threads * self.unroll
        if rows.count < 2**31 - 2**16:
            self._copy([block * step + thread + i * self.threads for i in range(self.unroll)], ends, rows)
        else:
            for i in cutlass.range(self.unroll, unroll=1):
                self._copy([Int64(block) * step + Int64(thread + i * self.threads)], ends, rows)

    def _copy(self, indices: list[Any], ends: Ends, rows: Rows) -> None:
        pieces, width = self._pieces(indices, ends, rows), self.width
        ptx.wait_for_previous_kernel(self.variant.arch)
        size, stride = width * self.source_size, rows.inner.source_stride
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

    def _pieces(self, indices: list[Any], ends: Ends, rows: Rows) -> list[Piece]:
        inner, width, pieces = rows.inner, self.width, []
        parts = [split(index, rows.pieces, rows.divisor) for index in indices]
        for index, (_, piece), row in zip(indices, parts, locate(rows.outer, [part[0] for part in parts]), strict=True):
            source, target, exists = (
                ends.source + row.source,
                ends.target + row.target,
                index < type(index)(rows.count),
            )
            if width == 1:
                first, start = Int64(piece), Int32(0)
                end, source_end = Int32(1), Int32(piece < type(piece)(inner.source_extent))
            else:
                first = Int64(piece) * width - Int64(
                    (Int32(target) & (width * self.target_size - 1)) // self.target_size
                )
                start = Int32(cutlass.max(-first, 0))
                end, source_end = (
                    Int32(cutlass.max(cutlass.min(length - first, 2 * width), 0)) for length in inner[:2]
                )
            end, source_end = (ptx.select(exists, end, 0), ptx.select(exists & (row.present != 0), source_end, 0))
            stride = inner.target_stride if width == 1 else self.target_size
            pieces.append(Piece(source + first * inner.source_stride, target + first * stride, start, end, source_end))
        return pieces

    @cute.jit
    def _finish(self, piece: Piece, is_loaded: Boolean, words: Any, stride: Int64, ends: Ends) -> None:
        width, size = self.width, self.target_size
        if is_loaded:
            ptx.store(piece.target, self.converted(words, width), width * size)
        elif (piece.start == 0) & (piece.source_end == 2 * width) & (stride == self.source_size):
            ptx.store(piece.target, self.converted(self.load_unaligned(piece.source), width), width * size)
        elif (piece.start == 0) & (piece.source_end >= width):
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
