"""How a warp reads its slab of a packed cell, widens it and applies its scales. Both packed kernels do it so.

Codes widen to the activations' dtype exactly, and scales multiply float32 sums, so no weight is ever rounded.
`cubinet.format.weights.layout` has the terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.schema import Variant
from cubinet.format.weights.base import Pairs
from cubinet.format.weights.layout import (
    CELL_DEPTH,
    PANEL_HEADER,
    PANEL_ROWS,
    SCALE_BYTES,
    SLAB_ROWS,
    STEP_DEPTH,
    VECTOR_BYTES,
    Layout,
)
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import log2
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix
from cubinet_aot.kernels.gemm.operands import Operands

STEPS_PER_HALF = CELL_DEPTH // STEP_DEPTH // 2  # a cell is widened a half at a time
_ROWS_PER_LANE = 2


class _RegisterPairs(Pairs):
    def fma(self, x: Int32, y: Int32 | int, addend: Int32 | int) -> Int32:
        # With side effects, so that the compiler leaves a widening where it is: under the instructions before it.
        kind = "bf16x2" if self.dtype == "bfloat16" else "f16x2"
        return ptx.asm(f"fma.rn.{kind} $0, $1, $2, $3;", x, y, addend, results=[Int32])[0]

    def merge(self, word: Int32, mask: int, bits: Int32 | int) -> Int32:
        # Left to itself, the compiler spends two instructions on two constants.
        return ptx.pure("lop3.b32 $0, $1, $2, $3, 0xEA;", word, Int32(mask), Int32(bits), results=[Int32])[0]

    def at_least_zero(self, number: Int32) -> Int32:
        return cutlass.max(number, 0)


class Stored(NamedTuple):
    """A lane's share of half a cell, as it was read."""

    words: list[Int32]
    tags: list[list[Int32]]  # for each group that it touches, those of the lane's two rows


class Stretch(NamedTuple):
    """Steps of a half that share their scales."""

    steps: range  # within the half
    group: int  # within the cell
    starts_group: bool
    ends_group: bool


class Cells:
    def __init__(self, variant: Variant) -> None:
        assert variant.weights
        self.layout = Layout(variant.weights)
        self.format, self.pairs = self.layout.format, _RegisterPairs(variant.operands["a"].dtype)
        self.steps_per_group = self.layout.group_depth // STEP_DEPTH

    def address(self, weights: Matrix, batch: Int32, row: Int32, k: Int32 | int) -> Int64:
        """Of the cell that holds this weight."""
        return weights.at(batch, row >> log2(PANEL_ROWS), k >> log2(CELL_DEPTH)) + PANEL_HEADER

    def stretches(self, half: int) -> list[Stretch]:
        """Without a scale for each group, the whole half is one, and no group ever starts or ends."""
        if not self.layout.scales_groups:
            return [Stretch(range(STEPS_PER_HALF), 0, starts_group=False, ends_group=False)]
        length, stretches = min(self.steps_per_group, STEPS_PER_HALF), []
        for first in range(0, STEPS_PER_HALF, length):
            group, within = divmod(half * STEPS_PER_HALF + first, self.steps_per_group)
            ends_group = within + length == self.steps_per_group
            stretches.append(Stretch(range(first, first + length), group, within == 0, ends_group))
        return stretches

    def read(self, slab: Int32, half: int) -> Stored:
        """From the slab at this address in shared memory."""
        lane, vectors, words = cute.arch.lane_idx(), self.format.words_per_step, []
        for vector in range(half * vectors, (half + 1) * vectors):
            words += ptx.load(slab + lane * VECTOR_BYTES, VECTOR_BYTES, vector * 32 * VECTOR_BYTES)
        tags = []
        if self.format.has_tags:
            own = slab + (lane >> 2) * _ROWS_PER_LANE
            for step in range(half * STEPS_PER_HALF, (half + 1) * STEPS_PER_HALF, self.steps_per_group):
                first = self.layout.tags_offset + step // self.steps_per_group * SLAB_ROWS
                tags.append([ptx.load(own, 1, first + row)[0] for row in range(_ROWS_PER_LANE)])
        return Stored(words, tags)

    def widen(self, stored: Stored) -> list[Int32]:
        """The instructions' left operands, step after step."""
        prepared = [[self.format.prepare(tag, self.pairs) for tag in group] for group in stored.tags]
        count, widened = self.format.words_per_step, []
        for step in range(STEPS_PER_HALF):
            of_group = prepared[step // self.steps_per_group] if prepared else [None] * _ROWS_PER_LANE
            widened += self.format.widen(stored.words[step * count : (step + 1) * count], of_group, self.pairs)
        return widened

    def group_scales(self, slab: Int32, group: int) -> list[Float32]:
        """Of the lane's two rows."""
        size, offset = _ROWS_PER_LANE * SCALE_BYTES, self.layout.scales_offset + group * SLAB_ROWS * SCALE_BYTES
        return [word.bitcast(Float32) for word in ptx.load(slab + (cute.arch.lane_idx() >> 2) * size, size, offset)]

    def row_scales(self, operands: Operands, batch: Int32, row: Int32) -> list[Float32] | None:
        """Of the lane's two rows in the slab that starts at `row`, from global memory. None if groups have them."""
        if self.layout.scales_groups:
            return None
        own = (row & (PANEL_ROWS - 1)) + (cute.arch.lane_idx() >> 2) * _ROWS_PER_LANE
        address = operands.left.at(batch, row >> log2(PANEL_ROWS)) + Int64(own * SCALE_BYTES)
        words = ptx.load(address, _ROWS_PER_LANE * SCALE_BYTES, when=row < operands.extents.p)
        return [word.bitcast(Float32) for word in words]


def _row_of(value: int) -> int:
    """Which of a lane's two rows its accumulator of this index is in."""
    return value // 2 % 2


def add_scaled(totals: cute.Tensor, sums: cute.Tensor, scales: Sequence[Float32]) -> None:
    for i in range(cute.size(sums)):
        # With side effects, so that the sums are read before the next instruction overwrites them, and not copied.
        text = "fma.rn.f32 $0, $1, $2, $3;"
        totals[i] = ptx.asm(text, sums[i], scales[_row_of(i)], totals[i], results=[Float32])[0]


def scale_rows(totals: cute.Tensor, scales: Sequence[Float32] | None) -> None:
    if scales:
        for i in range(cute.size(totals)):
            totals[i] = ptx.compute("mul.rn.f32", Float32, totals[i], scales[_row_of(i)])
