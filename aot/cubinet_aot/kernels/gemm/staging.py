"""Stores fragments through shared memory, so that global memory sees whole lines.

Each warp has buffers of its own, so no warp waits for another.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import TYPES, element, to_words
from cubinet_aot.kernels.gemm import tma
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix

ROWS = 16


class Staging:
    """`buffers` for each warp, each holding one fragment of `columns`. With `transposed`, lines run along P."""

    def __init__(self, dtype: str, columns: int, buffers: int, arch: str, *, transposed: bool = False) -> None:
        self.dtype, self.columns, self.buffers, self.transposed = dtype, columns, buffers, transposed
        self.size, self.has_stmatrix = ITEMSIZE[dtype], not arch.startswith("sm_8")
        self.pitch, self.buffer_bytes = (ROWS if transposed else columns) * self.size, ROWS * columns * self.size
        self.bytes_per_warp = buffers * self.buffer_bytes

    def _inner_first(self, along_p: Any, along_q: Any) -> tuple[Any, Any]:
        return (along_p, along_q) if self.transposed else (along_q, along_p)

    def describe(self, out: Matrix, batches: Int32, rows: Int32, columns: Int32) -> tma.TensorMap:
        extents, box = (*self._inner_first(rows, columns), batches), (*self._inner_first(ROWS, self.columns), 1)
        strides = self._inner_first(out.p_stride, out.q_stride)[1], out.batch_stride
        return tma.describe(out.address, TYPES[self.dtype], extents, strides, box)

    def _swizzled(self, row: Any, byte: Any) -> Int32:
        offset = row * self.pitch + byte
        return offset ^ ((offset >> 3) & (self.pitch - 16))

    def _fill(self, buffer: Int32, values: list[Any]) -> None:
        lane, words, pair = cute.arch.lane_idx(), to_words(values, self.dtype), 2 * self.size
        if self.size == 2 and self.has_stmatrix:
            text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16 [$0], {ptx.registers(1, 4)};"
            for i in range(0, len(words), 4):
                line, byte = lane & 15, (lane & 16) + i * 8
                if self.transposed:
                    line, byte = (lane & 7) + (lane >> 4) * 8 + i * 4, (lane & 8) * 2
                ptx.asm(text, buffer + self._swizzled(line, byte), *words[i : i + 4])
            return
        for i in range(len(values) // 2):
            address = buffer + self._swizzled(lane >> 2, ((lane & 3) + i // 2 * 4) * pair)
            ptx.store(address, element(words, i, pair), pair, i % 2 * 8 * self.pitch)

    @cute.jit
    def store_by_tma(self, buffers: Int32, target: Int64, fragment: Fragment, values: list[Any], step: Any) -> None:
        """Needs a 16-byte aligned output. The steps of a tile must be a multiple of the buffers."""
        buffer, place = buffers + step % self.buffers * self.buffer_bytes, fragment.place
        cute.arch.cp_async_bulk_wait_group(self.buffers - 1, read=True)
        cute.arch.sync_warp()
        self._fill(buffer, values)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            copy = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$0, {$2, $3, $4}], [$1];"
            ptx.asm(copy, target, buffer, *self._inner_first(place.p, place.q), place.batch)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def store_in_group(
        self, buffers: Int32, target: Int64, out: Matrix, fragment: Fragment, values: list[Any], step: Any
    ) -> None:
        """TMA clips only at the end of the tensor, so it cannot take the last rows of a group."""
        if fragment.place.p_end - fragment.place.p >= ROWS:
            self.store_by_tma(buffers, target, fragment, values, step)
        else:
            Fragment.store(fragment, out, self.dtype, values)
            cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def store_by_vectors(self, buffer: Int32, out: Matrix, fragment: Fragment, values: list[Any], _: Any) -> None:
        """For any output: 16 bytes from each lane where it allows that, and otherwise from registers."""
        lane, place, lanes = cute.arch.lane_idx(), fragment.place, self.pitch // 16
        is_aligned = (out.address | out.batch_stride | out.p_stride) & 15 == 0
        if is_aligned & (out.q_stride == self.size) & (place.q_end - place.q >= self.columns):
            cute.arch.sync_warp()
            self._fill(buffer, values)
            cute.arch.sync_warp()
            for first in cutlass.range_constexpr(0, ROWS, 32 // lanes):
                row, byte = first + lane // lanes, lane % lanes * 16
                address = out.at(place.batch, place.p + row) + Int64(place.q) * self.size + Int64(byte)
                words = ptx.load(buffer + self._swizzled(row, byte), 16)
                ptx.store(address, words, 16, when=place.p + row < place.p_end)
        else:
            Fragment.store(fragment, out, self.dtype, values)

    def store_by_lanes(self, buffer: Int32, out: Matrix, fragment: Fragment, values: list[Any], _: Any) -> None:
        """For rows at any alignment: the lanes of a warp write neighbouring elements."""
        lane, place = cute.arch.lane_idx(), fragment.place
        cute.arch.sync_warp()
        self._fill(buffer, values)
        cute.arch.sync_warp()
        address = out.at(place.batch, place.p) + Int64(place.q + lane) * self.size
        rows, columns = place.p_end - place.p, place.q_end - place.q - lane
        # A few rows at a time, because the accumulators leave few registers.
        for top in range(0, ROWS, 8):
            spots = [(row, column) for row in range(top, top + 8) for column in range(0, self.columns, 32)]
            words = [ptx.load(buffer + self._swizzled(row, (lane + q) * self.size), self.size) for row, q in spots]
            for (row, column), word in zip(spots, words, strict=True):
                address += out.p_stride if row and not column else 0
                ptx.store(address, word, self.size, column * self.size, when=(rows > row) & (columns > column))
