"""One operand of the warp-level GEMM on its way from global memory, through shared memory, to registers."""

from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE, nbytes
from cubinet.format.schema import Operand
from cubinet_aot.families.units import LINE, VECTOR, elements_in
from cubinet_aot.families.warp_layout import NARROWEST_ASYNC
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import log2
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix

_STEP = 32  # bytes of K in one instruction
Index: TypeAlias = Int32 | int


class Source(NamedTuple):
    """Where a block's tiles start. `rows` is how many exist; with a gate, in each half."""

    matrix: Matrix
    batch: Int32
    row: Int32
    rows: Int32
    depth: Int32


class _Span(NamedTuple):
    """A tile along one axis of its operand: where it starts, where the operand ends, and the stride in bytes."""

    start: Int32
    end: Int32
    stride: Int64


class WarpTile:
    """A `rows` × `depth` tile. Its lines in shared memory run the same way as in global memory."""

    def __init__(self, operand: Operand, rows: int, depth: int, threads: int, *, k_major: bool, gated: bool) -> None:
        self.rows, self.depth, self.k_major, self.gated = rows, depth, k_major, gated
        self.size, self.access = ITEMSIZE[operand.dtype], operand.alignment
        self.is_strided = operand.layout == "any"
        self.step_depth = elements_in(operand.dtype, _STEP)
        self.lines, self.columns = (rows, depth) if k_major else (depth, rows)
        self.pitch = nbytes(operand.dtype, self.columns)
        self.bytes = self.lines * self.pitch
        self.lanes = min(self.pitch // self.access, threads)  # threads along a line
        self.line_step = threads // self.lanes  # between the lines of one thread
        self.gate_shift = int(gated)  # a gated tile takes half its rows from each half of the operand

    def _offset(self, line: Index, byte: Index) -> Index:
        """Eight neighbouring lines put the same 16 bytes in different banks."""
        if self.pitch >= LINE:
            return line * self.pitch + (byte ^ ((line & 7) << 4))
        return line * self.pitch + (byte ^ ((line * self.pitch >> 3) & (self.pitch - 16)))

    @cute.jit
    def fetch(self, source: Source, k: Int32, stage: Int32) -> None:
        """Start filling a stage. What lies past the operand's edge becomes zero."""
        if cutlass.const_expr(self.access < VECTOR):
            self._fetch(source, k, stage, is_inside=False)
        elif self._is_inside(source, k):
            self._fetch(source, k, stage, is_inside=True)  # a second copy of the code, with no bounds to check
        else:
            self._fetch(source, k, stage, is_inside=False)

    def _is_inside(self, source: Source, k: Int32) -> Boolean:
        rows_left = source.rows - (source.row >> self.gate_shift)
        return (rows_left >= self.rows >> self.gate_shift) & (source.depth - k >= self.depth)

    def _fetch(self, source: Source, k: Int32, stage: Int32, *, is_inside: bool) -> None:
        thread, matrix, width = cute.arch.thread_idx()[0], source.matrix, self.access // self.size
        first_line = thread >> log2(self.lanes)
        first_column = (thread & (self.lanes - 1)) * width
        along_rows = _Span(source.row, source.rows, matrix.p_stride)
        along_k = _Span(k, source.depth, matrix.q_stride)
        lines, columns = (along_rows, along_k) if self.k_major else (along_k, along_rows)
        column_stride = columns.stride if self.is_strided else self.size
        # Only whole vectors can bypass L1.
        copy = f"cp.async.{'cg' if self.access == VECTOR else 'ca'}.shared.global.L2::128B [$0], [$1], {self.access}"
        # A thread's lines are evenly spaced in global memory, unless they hop between a gate's halves.
        is_even = not self.gated or self.line_step % 16 == 0

        through_registers = []
        for across in range(0, self.columns, self.lanes * width):
            column = first_column + across
            start = matrix.at(source.batch, None) + Int64(columns.start + column) * column_stride
            size = cutlass.max(cutlass.min(columns.end - columns.start - column, width), 0) * self.size
            address = start
            for down in range(0, self.lines, self.line_step):
                line = first_line + down
                # With a gate, lines alternate in eights between the halves, and `own` counts within a half.
                own = (lines.start >> 1) + ((line >> 4) << 3) + (line & 7) if self.gated else lines.start + line
                if down and is_even:
                    address += lines.stride * (self.line_step >> self.gate_shift)
                else:
                    half_start = ((line >> 3) & 1) * lines.end * self.gate_shift
                    address = start + Int64(own + half_start) * lines.stride
                if self.line_step % 8:
                    target = stage + self._offset(line, column * self.size)
                else:  # the swizzle repeats every eight lines
                    target = stage + self._offset(first_line, column * self.size) + down * self.pitch

                if self.access < NARROWEST_ASYNC:
                    words = ptx.load(address, self.access, when=(own < lines.end) & (size > 0))
                    through_registers.append((target, words))
                elif is_inside:
                    ptx.asm(f"{copy};", target, address)
                else:
                    ptx.asm(f"{copy}, $2;", target, address, ptx.select(own < lines.end, size, 0))
        # All loads are issued before the first store waits for one.
        for target, words in through_registers:
            ptx.store(target, words, self.access)

    def _at(self, row: Index, k: Index) -> Index:
        return self._offset(row, k * self.size) if self.k_major else self._offset(k, row * self.size)

    def read(self, stage: Int32, first: Int32, row: int, step: int, *, rows_first: bool) -> list[Int32]:
        """Four 8-row × 16-byte blocks of the 16 rows at `first + row`, as `mma.sync` takes them.

        They come in the order of its A operand with `rows_first`, and otherwise as two of its B operands.
        """
        lane = cute.arch.lane_idx()
        k, block_depth = step * self.step_depth, self.step_depth // 2
        # Whole lines further on, the swizzle is the same, so `row` can go into the instruction's offset.
        row_start, offset = (first, row * self.pitch) if self.k_major else (first + row, 0)

        def block_of(low_bit: Index, high_bit: Index) -> tuple[Index, Index]:
            """Where a block lies along the rows and along K, from the bits of its number."""
            return (low_bit, high_bit) if rows_first else (high_bit, low_bit)

        if self.k_major or self.size == 2:
            # Each lane names one line of one block.
            row_block, k_block = block_of((lane >> 3) & 1, lane >> 4)
            own_row, own_k = (lane & 7, 0) if self.k_major else (0, lane & 7)
            address = stage + self._at(row_start + row_block * 8 + own_row, k + k_block * block_depth + own_k)
            load = f"ldmatrix.sync.aligned.m8n8.x4{'' if self.k_major else '.trans'}.shared.b16"
            return ptx.asm(f"{load} {ptx.registers(0, 4)}, [$4+{offset}];", address, results=[Int32] * 4)

        # Only 16-bit elements can be transposed by the load itself, so each lane gathers its own word.
        words, per_word = [], 4 // self.size
        for block in range(4):
            row_block, k_block = block_of(block & 1, block >> 1)
            own_row = row_start + row_block * 8 + (lane >> 2)
            own_k = k + k_block * block_depth + (lane & 3) * per_word
            elements = [ptx.load(stage + self._at(own_row, own_k + i), self.size)[0] for i in range(per_word)]
            words += join(elements, self.size)
        return words

    def read_along_k(self, stage: Int32, row: Int32, k: Int32) -> list[Int32]:
        """Four 32-bit elements of one row."""
        if self.k_major:
            return ptx.load(stage + self._at(row, k), 16)
        return [ptx.load(stage + self._at(row, k + i), 4)[0] for i in range(4)]
