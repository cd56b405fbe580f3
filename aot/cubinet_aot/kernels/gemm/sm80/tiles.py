"""One operand of the warp-level GEMM on its way from global memory, through shared memory, to registers."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix

STEP = 32  # bytes of K in one instruction


class Source(NamedTuple):
    """Where a block's tiles start. `rows` is how many exist; with a gate, in each half."""

    matrix: Matrix
    batch: Int32
    row: Int32
    rows: Int32
    depth: Int32


class WarpTile:
    """A `rows` × `depth` tile. Its lines in shared memory run the same way as in global memory."""

    def __init__(self, operand: Operand, rows: int, depth: int, threads: int, *, k_major: bool, gated: bool) -> None:
        self.size, self.access = ITEMSIZE[operand.dtype], operand.alignment
        self.k_major, self.gated = k_major, int(gated)
        self.rows, self.depth, self.is_strided = rows, depth, operand.layout == "any"
        self.lines, self.pitch = (rows, depth * self.size) if k_major else (depth, rows * self.size)
        self.bytes = self.lines * self.pitch
        self.lanes = min(self.pitch // self.access, threads)  # threads along a line
        self.line_step = threads // self.lanes

    def _offset(self, line: Any, byte: Any) -> Any:
        """Eight neighbouring lines put the same 16 bytes in different banks."""
        if self.pitch >= 128:
            return line * self.pitch + (byte ^ ((line & 7) << 4))
        return line * self.pitch + (byte ^ ((line * self.pitch >> 3) & (self.pitch - 16)))

    @cute.jit
    def fetch(self, source: Source, k: Int32, stage: Int32) -> None:
        """Start filling a stage. What lies past the operand's edge becomes zero."""
        if cutlass.const_expr(self.access < 16):
            self._fetch(source, k, stage, is_inside=False)
        elif (source.rows - (source.row >> self.gated) >= self.rows >> self.gated) & (source.depth - k >= self.depth):
            self._fetch(source, k, stage, is_inside=True)
        else:
            self._fetch(source, k, stage, is_inside=False)

    def _fetch(self, source: Source, k: Int32, stage: Int32, *, is_inside: bool) -> None:
        thread, matrix, width = cute.arch.thread_idx()[0], source.matrix, self.access // self.size
        first_line, first_column = (thread >> (self.lanes.bit_length() - 1), (thread & (self.lanes - 1)) * width)
        if self.k_major:
            line_start, line_end, line_stride = source.row, source.rows, matrix.p_stride
            column_start, column_end, column_stride = k, source.depth, matrix.q_stride
        else:
            line_start, line_end, line_stride = k, source.depth, matrix.q_stride
            column_start, column_end, column_stride = source.row, source.rows, matrix.p_stride
        stride = column_stride if self.is_strided else self.size
        copy = f"cp.async.{'cg' if self.access == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {self.access}"
        stores = []
        for across in range(0, self.pitch // self.size, self.lanes * width):
            column = first_column + across
            start = matrix.at(source.batch, None) + Int64(column_start + column) * stride
            size = cutlass.max(cutlass.min(column_end - column_start - column, width), 0) * self.size
            address = start
            for down in range(0, self.lines, self.line_step):
                line = first_line + down
                own = (line_start >> 1) + ((line >> 4) << 3) + (line & 7) if self.gated else line_start + line
                if down and not (self.gated and self.line_step % 16):
                    address += line_stride * (self.line_step >> self.gated)
                else:
                    address = start + Int64(own + ((line >> 3) & 1) * line_end * self.gated) * line_stride
                if self.line_step % 8:
                    target = stage + self._offset(line, column * self.size)
                else:
                    target = stage + self._offset(first_line, column * self.size) + down * self.pitch
                if self.access < 4:
                    stores.append((target, ptx.load(address, self.access, when=(own < line_end) & (size > 0))))
                elif is_inside:
                    ptx.asm(f"{copy};", target, address)
                else:
                    ptx.asm(f"{copy}, $2;", target, address, ptx.select(own < line_end, size, 0))
        for target, words in stores:
            ptx.store(target, words, self.access)

    def _at(self, row: Any, k: Any) -> Any:
        return self._offset(row, k * self.size) if self.k_major else self._offset(k, row * self.size)

    def read(self, stage: Int32, first: Int32, row: int, step: int, *, rows_first: bool) -> list[Int32]:
        """Four 8-row × 16-byte blocks of the 16 rows at `first + row`, as `mma.sync` takes them.

        They come in the order of its A operand with `rows_first`, and otherwise as two of its B operands.
        """
        lane, half = cute.arch.lane_idx(), 16 // self.size
        k, rows_ahead = step * 2 * half, row * self.pitch * self.k_major
        row_start = first if self.k_major else first + row
        if self.k_major or self.size == 2:
            low, high = (lane >> 3) & 1, lane >> 4
            row_block, k_block = (low, high) if rows_first else (high, low)
            own_row, own_k = (lane & 7, 0) if self.k_major else (0, lane & 7)
            address = stage + self._at(row_start + row_block * 8 + own_row, k + k_block * half + own_k)
            load = f"ldmatrix.sync.aligned.m8n8.x4{'' if self.k_major else '.trans'}.shared.b16"
            return ptx.asm(f"{load} {ptx.registers(0, 4)}, [$4+{rows_ahead}];", address, results=[Int32] * 4)
        # Only 16-bit elements can be transposed by the load itself.
        words, count = [], 4 // self.size
        for block in range(4):
            row_block, k_block = (block & 1, block >> 1) if rows_first else (block >> 1, block & 1)
            own_row, own_k = row_start + row_block * 8 + (lane >> 2), k + k_block * half + (lane & 3) * count
            words += join(
                [ptx.load(stage + self._at(own_row, own_k + i), self.size)[0] for i in range(count)], self.size
            )
        return words

    def read_along_k(self, stage: Int32, row: Int32, k: Any) -> list[Int32]:
        """Four 32-bit elements of one row."""
        if self.k_major:
            return ptx.load(stage + self._at(row, k), 16)
        return [ptx.load(stage + self._at(row, k + i), 4)[0] for i in range(4)]
