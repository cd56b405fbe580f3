"""The accumulator values that one thread holds, and their places in global memory.

Kernels name their axes P (the matrix instruction's rows) and Q (its columns). These are M and N,
or N and M when a design swaps the operands.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import to_floats, to_words


class Matrix(NamedTuple):
    """A batch of matrices in global memory. Strides are Int64, in bytes; None marks a broadcast axis."""

    address: Int64
    batch_stride: Int64
    p_stride: Any
    q_stride: Any

    def at(self, batch: Int32, p: Int32 | None, q: Int32 | None = None) -> Int64:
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

    def moved(self, p: Any, q: Any) -> "Place":
        return self._replace(p=self.p + p, q=self.q + q)


class Fragment:
    """One thread's share of a `rows` × `columns` piece: two neighbours in each 8 × 8 block."""

    def __init__(self, place: Place, rows: int, columns: int, *, q_is_contiguous: bool) -> None:
        lane = cute.arch.lane_idx()
        self.place, self.rows, self.columns, self.q_is_contiguous = place, rows, columns, q_is_contiguous
        self.p, self.q = place.p + (lane >> 2), place.q + (lane & 3) * 2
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
        return [values[i] for i in range(len(self.offsets))]

    @cute.jit
    def store(self, matrix: Matrix, dtype: cutlass.Constexpr[str], values: Sequence[Any]) -> None:
        """Write the values that belong to the output, straight from registers."""
        if cutlass.const_expr(self.q_is_contiguous):
            if self._takes_pairs(matrix, dtype):
                self._store(matrix, dtype, values, 2, ITEMSIZE[dtype])
            else:
                self._store(matrix, dtype, values, 1, matrix.q_stride)
        else:
            self._store(matrix, dtype, values, 1, matrix.q_stride)

    def _takes_pairs(self, matrix: Matrix, dtype: str) -> Boolean:
        size, place = ITEMSIZE[dtype], self.place
        bits = matrix.address | matrix.batch_stride | matrix.p_stride
        return (matrix.q_stride == size) & (bits & (2 * size - 1) == 0) & (place.q_end - place.q >= self.columns)

    def _spots(self, matrix: Matrix, width: int, stride: Any) -> list[tuple[int, Int64, int, Boolean]]:
        """For each run of `width` values: its first, its address as a base and an offset, and whether it is inside."""
        rows = {p: matrix.at(self.place.batch, self.p + p) + Int64(self.q) * stride for p in range(0, self.rows, 8)}
        spots, inside = [], self.inside()
        for i, (p, q) in list(enumerate(self.offsets))[::width]:
            if isinstance(stride, int):
                spots.append((i, rows[p], q * stride, self.place.p_end - self.p > p))
            else:
                spots.append((i, rows[p], 0, inside[i]))
                rows[p] += stride * (7 if q % 2 else 1)
        return spots

    def _load(self, matrix: Matrix, dtype: str, width: int, stride: Any) -> list[Float32]:
        loads = [
            ptx.load(base, width * ITEMSIZE[dtype], offset, when=inside)
            for _, base, offset, inside in self._spots(matrix, width, stride)
        ]
        return [
            value for words in loads for value in [each for word in words for each in to_floats(word, dtype)][:width]
        ]

    def _store(self, matrix: Matrix, dtype: str, values: Sequence[Any], width: int, stride: Any) -> None:
        for i, base, offset, inside in self._spots(matrix, width, stride):
            ptx.store(base, to_words(values[i : i + width], dtype), width * ITEMSIZE[dtype], offset, when=inside)


def assign(registers: cute.Tensor, values: Sequence[Any]) -> None:
    """Carries values out of a run-time branch."""
    for i, value in enumerate(values):
        registers[i] = value
