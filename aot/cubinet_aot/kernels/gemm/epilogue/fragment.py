"""The accumulator values that one thread holds, and their places in global memory."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import to_floats, to_words


class Matrix(NamedTuple):
    """A batch of matrices in global memory. Strides are in bytes; None marks an axis that is broadcast."""

    address: Int64
    batch_stride: Int64
    p_stride: Int64
    q_stride: Int64
    half: Int32 | None = None  # if over 0: P alternates in eights between two halves of this many rows

    def at(self, batch: Int32, p: Int32 | None, q: Int32 | None = None) -> Int64:
        if self.half is not None and p is not None:
            # Past a half's end its last row repeats, as it does in packed weights.
            in_half = cutlass.min((p >> 4 << 3) + (p & 7), self.half - 1)
            p = ptx.select(self.half > 0, in_half + (p >> 3 & 1) * self.half, p)
        address = self.address + Int64(batch) * self.batch_stride
        for index, stride in ((p, self.p_stride), (q, self.q_stride)):
            if index is not None and stride is not None:
                address += Int64(index) * stride
        return address


class Place(NamedTuple):
    """Where a warp's piece of the output starts, and where the output ends."""

    batch: Int32
    p: Int32
    q: Int32
    p_end: Int32
    q_end: Int32

    def moved(self, p: Int32 | int, q: Int32 | int) -> "Place":
        return self._replace(p=self.p + p, q=self.q + q)


class _Access(NamedTuple):
    """One load or store of a thread's values from `first` on, at `base + offset`."""

    first: int
    base: Int64
    offset: int
    is_inside: Boolean


class Fragment:
    """One thread's share of a `rows` × `columns` piece: two neighbours in each 8 × 8 block."""

    def __init__(self, place: Place, rows: int, columns: int, *, q_is_contiguous: bool) -> None:
        lane = cute.arch.lane_idx()
        self.place, self.rows, self.columns, self.q_is_contiguous = place, rows, columns, q_is_contiguous
        # Where its first value lies, and how far from that each of them does, in the accumulators' order.
        self.p = place.p + (lane >> 2)
        self.q = place.q + (lane & 3) * 2
        self.offsets = [(p, q + i) for q in range(0, columns, 8) for p in range(0, rows, 8) for i in (0, 1)]

    def inside(self) -> list[Boolean]:
        """For each value, whether it belongs to the output."""
        rows, columns = self.place.p_end - self.p, self.place.q_end - self.q
        return [(rows > p) & (columns > q) for p, q in self.offsets]

    @cute.jit
    def load(self, matrix: Matrix, dtype: cutlass.Constexpr[str]) -> list[Float32]:
        """The matrix's value for each of the thread's. Those past the edge are zero."""
        values = cute.make_rmem_tensor(len(self.offsets), Float32)
        if cutlass.const_expr(self.q_is_contiguous):
            if self._takes_pairs(matrix, dtype):
                assign(values, self._load(matrix, dtype, 2, ITEMSIZE[dtype]))
            else:
                assign(values, self._load(matrix, dtype, 1, matrix.q_stride))
        else:
            assign(values, self._load(matrix, dtype, 1, matrix.q_stride))
        return values_of(values)

    @cute.jit
    def store(self, matrix: Matrix, dtype: cutlass.Constexpr[str], values: Sequence[Numeric]) -> None:
        """Write the values that belong to the output, straight from registers."""
        if cutlass.const_expr(self.q_is_contiguous):
            if self._takes_pairs(matrix, dtype):
                self._store(matrix, dtype, values, 2, ITEMSIZE[dtype])
            else:
                self._store(matrix, dtype, values, 1, matrix.q_stride)
        else:
            self._store(matrix, dtype, values, 1, matrix.q_stride)

    def _takes_pairs(self, matrix: Matrix, dtype: str) -> Boolean:
        """Whether two neighbours can move as one: they are adjacent, aligned, and never cut by the last column."""
        size, place = ITEMSIZE[dtype], self.place
        bits = matrix.address | matrix.batch_stride | matrix.p_stride
        return (matrix.q_stride == size) & (bits & (2 * size - 1) == 0) & (place.q_end - place.q >= self.columns)

    def _accesses(self, matrix: Matrix, width: int, stride: Int64 | int) -> list[_Access]:
        """One for each `width` values. A constant `stride` goes into the instruction's offset."""
        rows = {p: matrix.at(self.place.batch, self.p + p) + Int64(self.q) * stride for p in range(0, self.rows, 8)}
        accesses, inside = [], self.inside()
        for i in range(0, len(self.offsets), width):
            p, q = self.offsets[i]
            if isinstance(stride, int):
                accesses.append(_Access(i, rows[p], q * stride, self.place.p_end - self.p > p))
            else:
                accesses.append(_Access(i, rows[p], 0, inside[i]))
                rows[p] += stride * (7 if q % 2 else 1)  # on to the next block, or to the neighbour
        return accesses

    def _load(self, matrix: Matrix, dtype: str, width: int, stride: Int64 | int) -> list[Float32]:
        # All loads are issued before the first conversion waits for one.
        size, accesses = width * ITEMSIZE[dtype], self._accesses(matrix, width, stride)
        loads = [ptx.load(each.base, size, each.offset, when=each.is_inside) for each in accesses]
        values = []
        for words in loads:
            floats = [value for word in words for value in to_floats(word, dtype)]
            values += floats[:width]
        return values

    def _store(self, matrix: Matrix, dtype: str, values: Sequence[Numeric], width: int, stride: Int64 | int) -> None:
        for each in self._accesses(matrix, width, stride):
            words = to_words(values[each.first : each.first + width], dtype)
            ptx.store(each.base, words, width * ITEMSIZE[dtype], each.offset, when=each.is_inside)


def assign(registers: cute.Tensor, values: Sequence[Numeric]) -> None:
    """Carries values out of a run-time branch."""
    for i, value in enumerate(values):
        registers[i] = value


def values_of(registers: cute.Tensor) -> list[Numeric]:
    """The inverse of `assign`."""
    return [registers[i] for i in range(cute.size(registers))]
