"""Stores fragments through shared memory, so that global memory sees whole lines.

Each warp has buffers of its own, so no warp waits for another.
"""

import cutlass
from cutlass import Int32, Int64, Numeric, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import element, to_words
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix

ROWS = 16


class Staging:
    """`buffers` for each warp, each holding one fragment of `columns`. With `transposed`, lines run along P."""

    def __init__(self, dtype: str, columns: int, buffers: int, arch: str, *, transposed: bool = False) -> None:
        self.dtype, self.columns, self.buffers, self.transposed = dtype, columns, buffers, transposed
        self.size = ITEMSIZE[dtype]
        self.has_stmatrix = not arch.startswith("sm_8")
        self.pitch = (ROWS if transposed else columns) * self.size
        self.buffer_bytes = ROWS * columns * self.size
        self.bytes_per_warp = buffers * self.buffer_bytes

    def _swizzled(self, line: Int32 | int, byte: Int32) -> Int32:
        """TMA's swizzle for lines of this pitch. It also keeps a warp's stores in different banks."""
        offset = line * self.pitch + byte
        return offset ^ ((offset >> 3) & (self.pitch - 16))

    def fill(self, buffer: Int32, values: list[Numeric]) -> None:
        """Round a fragment's values and write them to a buffer."""
        lane, words = cute.arch.lane_idx(), to_words(values, self.dtype)
        if self.size == 2 and self.has_stmatrix:
            # Four 8 × 8 blocks at a time. Each lane names one line of one block.
            text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16 [$0], {ptx.registers(1, 4)};"
            for i in range(0, len(words), 4):
                if self.transposed:
                    line, byte = (lane & 7) + (lane >> 4) * 8 + i * 4, (lane & 8) * 2
                else:
                    line, byte = lane & 15, (lane & 16) + i * 8
                ptx.asm(text, buffer + self._swizzled(line, byte), *words[i : i + 4])
            return
        pair_size = 2 * self.size
        for pair in range(len(values) // 2):
            block, half = divmod(pair, 2)  # the second half is eight rows down
            address = buffer + self._swizzled(lane >> 2, ((lane & 3) + block * 4) * pair_size)
            ptx.store(address, element(words, pair, pair_size), pair_size, half * 8 * self.pitch)

    def _refill(self, buffer: Int32, values: list[Numeric]) -> None:
        cute.arch.sync_warp()  # every lane has read the last fragment
        self.fill(buffer, values)
        cute.arch.sync_warp()  # and has written this one

    @cute.jit
    def store_by_vectors(
        self, buffer: Int32, out: Matrix, fragment: Fragment, values: list[Numeric], _step: Int32 | int
    ) -> None:
        """For any output: 16 bytes from each lane where it allows that, and otherwise from registers."""
        lane, place = cute.arch.lane_idx(), fragment.place
        lanes_per_row = self.pitch // 16
        is_aligned = (out.address | out.batch_stride | out.p_stride) & 15 == 0
        if is_aligned & (out.q_stride == self.size) & (place.q_end - place.q >= self.columns):
            self._refill(buffer, values)
            for first in cutlass.range_constexpr(0, ROWS, 32 // lanes_per_row):
                row, byte = first + lane // lanes_per_row, lane % lanes_per_row * 16
                address = out.at(place.batch, place.p + row) + Int64(place.q) * self.size + Int64(byte)
                words = ptx.load(buffer + self._swizzled(row, byte), 16)
                ptx.store(address, words, 16, when=place.p + row < place.p_end)
        else:
            # Through the class: the DSL would take `fragment.store` for a change to `fragment`.
            Fragment.store(fragment, out, self.dtype, values)

    def store_by_lanes(
        self, buffer: Int32, out: Matrix, fragment: Fragment, values: list[Numeric], _step: Int32 | int
    ) -> None:
        """For rows at any alignment: the lanes of a warp write neighbouring elements."""
        lane, place = cute.arch.lane_idx(), fragment.place
        self._refill(buffer, values)
        address = out.at(place.batch, place.p) + Int64(place.q + lane) * self.size
        rows, columns = place.p_end - place.p, place.q_end - place.q - lane
        # A few rows at a time, because the accumulators leave few registers.
        for top in range(0, ROWS, 8):
            spots = [(row, column) for row in range(top, top + 8) for column in range(0, self.columns, 32)]
            words = [ptx.load(buffer + self._swizzled(row, (lane + q) * self.size), self.size) for row, q in spots]
            for (row, column), word in zip(spots, words, strict=True):
                if row > 0 and column == 0:
                    address += out.p_stride
                ptx.store(address, word, self.size, column * self.size, when=(rows > row) & (columns > column))
