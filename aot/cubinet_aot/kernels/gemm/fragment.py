"""The accumulator values that one thread holds, and their places in global memory.

Kernels name their axes P (the matrix instruction's rows) and Q (its columns). These are M and N,
or N and M when a design swaps the operands.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cubinet.dtypes import ITEMSIZE
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.numeric import to_floats, to_words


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
        """The matrix's value for each of the thread's. Those past the edge repeat the last inside."""
        wanted = [(p * (matrix.p_stride is not None), q * (matrix.q_stride is not None)) for p, q in self.offsets]
        distinct = list(dict.fromkeys(wanted))
        values = cute.make_rmem_tensor(len(distinct), Float32)
        if cutlass.const_expr(self.q_is_contiguous and matrix.q_stride is not None):
            if self._takes_pairs(matrix, dtype):
                assign(values, self._load_pairs(matrix, dtype, distinct))
            else:
                assign(values, self._load_singly(matrix, dtype, distinct))
        else:
            assign(values, self._load_singly(matrix, dtype, distinct))
        return [values[distinct.index(offset)] for offset in wanted]

    @cute.jit
    def store(self, matrix: Matrix, dtype: cutlass.Constexpr[str], values: Sequence[Any]) -> None:
        """Write the values that belong to the output, straight from registers."""
        if cutlass.const_expr(self.q_is_contiguous):
            if self._takes_pairs(matrix, dtype):
                self._store_pairs(matrix, dtype, values)
            else:
                self._store_singly(matrix, dtype, values)
        else:
            self._store_singly(matrix, dtype, values)

    def _takes_pairs(self, matrix: Matrix, dtype: str) -> Boolean:
        size, place = ITEMSIZE[dtype], self.place
        bits = matrix.address | matrix.batch_stride | (0 if matrix.p_stride is None else matrix.p_stride)
        return (matrix.q_stride == size) & (bits & (2 * size - 1) == 0) & (place.q_end - place.q >= self.columns)

    def _row(self, matrix: Matrix, p: int) -> Int64:
        return matrix.at(self.place.batch, cutlass.min(self.p + p, self.place.p_end - 1))

    def _load_pairs(self, matrix: Matrix, dtype: str, offsets: list[tuple[int, int]]) -> list[Float32]:
        size = ITEMSIZE[dtype]
        rows = {p: self._row(matrix, p) + Int64(self.q) * size for p in dict(offsets)}
        words = [word for p, q in offsets[::2] for word in ptx.load(rows[p], 2 * size, q * size)]
        return [value for word in words for value in to_floats(word, dtype)]

    def _load_singly(self, matrix: Matrix, dtype: str, offsets: list[tuple[int, int]]) -> list[Float32]:
        rows = {p: self._row(matrix, p) for p in dict(offsets)}
        stride = 0 if matrix.q_stride is None else matrix.q_stride
        addresses = (rows[p] + Int64(cutlass.min(self.q + q, self.place.q_end - 1)) * stride for p, q in offsets)
        return [to_floats(ptx.load(address, ITEMSIZE[dtype])[0], dtype)[0] for address in addresses]

    def _store_pairs(self, matrix: Matrix, dtype: str, values: Sequence[Any]) -> None:
        size = ITEMSIZE[dtype]
        rows = {p: matrix.at(self.place.batch, self.p + p) + Int64(self.q) * size for p in dict(self.offsets)}
        for i in range(0, len(values), 2):
            p, q = self.offsets[i]
            inside = self.place.p_end - self.p > p
            ptx.store(rows[p], to_words(values[i : i + 2], dtype), 2 * size, q * size, when=inside)

    def _store_singly(self, matrix: Matrix, dtype: str, values: Sequence[Any]) -> None:
        rows = {p: matrix.at(self.place.batch, self.p + p, self.q) for p in dict(self.offsets)}
        for (p, q), value, inside in zip(self.offsets, values, self.inside(), strict=True):
            ptx.store(rows[p] + matrix.q_stride * q, to_words([value], dtype), ITEMSIZE[dtype], when=inside)


def assign(registers: cute.Tensor, values: Sequence[Any]) -> None:
    """Carries values out of a run-time branch."""
    for i, value in enumerate(values):
        registers[i] = value
