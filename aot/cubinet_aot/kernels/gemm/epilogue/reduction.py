"""Deterministic reductions: each warp writes partial results, and a second kernel folds them in order.

A reduction's workspace is float32, shaped (kept values, batch, partial results).
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import Stream
from cubinet_aot.kernels.common.numeric import to_words
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment
from cubinet_aot.kernels.gemm.epilogue.graph import Primitives

THREADS = 128
Combine = Callable[[Float32, Float32], Float32]
# Each with the value that changes nothing.
_OPERATORS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0.0),
    "max": (Primitives.maximum, -math.inf),
    "min": (Primitives.minimum, math.inf),
}
# The bits of a lane's number that move it along each axis of a fragment.
_Q_LANE_BITS: Sequence[int] = (1, 2)
_P_LANE_BITS: Sequence[int] = (4, 8, 16)
_LANE_BITS: Sequence[int] = (*_Q_LANE_BITS, *_P_LANE_BITS)


class Partials(NamedTuple):
    """A reduction's workspace."""

    address: Int64
    batches: Int64
    count: Int64  # partial results for each kept value in each batch


def _across_lanes(value: Float32, combine: Combine, lane_bits: Sequence[int]) -> Float32:
    for bit in lane_bits:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, bit))
    return value


def write_partials(
    partials: Partials, reduce: str, fragment: Fragment, values: list[Float32], *, keep_p: bool, keep_q: bool
) -> None:
    """Fold a warp's piece along the axes that are not kept."""
    combine, identity = _OPERATORS[reduce]
    place, lane = fragment.place, cute.arch.lane_idx()

    # First within the thread, for each kept row or column that it has.
    folded: dict[int, Float32] = {}
    for (p, q), value, inside in zip(fragment.offsets, values, fragment.inside(), strict=True):
        kept = p if keep_p else q if keep_q else 0
        value = ptx.select(inside, value, identity)
        folded[kept] = combine(folded[kept], value) if kept in folded else value

    # A fragment's partial result is numbered by where it lies, so the order of the sums never depends on timing.
    down, across = Int64(place.p // fragment.rows), Int64(place.q // fragment.columns)
    if keep_p:
        first, end, part, lane_bits = fragment.p, place.p_end, across, _Q_LANE_BITS
    elif keep_q:
        first, end, part, lane_bits = fragment.q, place.q_end, down, _P_LANE_BITS
    else:
        part = down * Int64((place.q_end - 1) // fragment.columns + 1) + across
        first, end, lane_bits = Int32(0), Int32(1), _LANE_BITS

    # Then across the lanes that share a kept value, of which the first writes.
    writes = (lane & sum(lane_bits) == 0) & (place.p < place.p_end) & (place.q < place.q_end)
    for kept, value in folded.items():
        index = (Int64(first + kept) * partials.batches + Int64(place.batch)) * partials.count + part
        total = to_words([_across_lanes(value, combine, lane_bits)], "float32")
        ptx.store(partials.address + index * 4, total, 4, when=writes & (end - first > kept))


class Fold:
    """The second kernel: one block for each value of the result."""

    def __init__(self, reduce: str, dtype: str) -> None:
        self.combine, self.identity = _OPERATORS[reduce]
        self.dtype = dtype

    @cute.jit
    def __call__(
        self, partials: Partials, kept: Int64, address: Int64, batch_stride: Int64, stride: Int64, stream: Stream
    ) -> None:
        """A result without a batch stride is reduced across the batch too."""
        batches, count = partials.batches, partials.count
        if batch_stride == 0:
            batches, count = Int64(1), count * batches
        self.kernel(partials.address, count, Int32(batches), address, batch_stride, stride).launch(
            grid=[Int32(kept * batches), 1, 1], block=[THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def kernel(
        self, source: Int64, count: Int64, batches: Int32, address: Int64, batch_stride: Int64, stride: Int64
    ) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        by_warp = cute.make_tensor(cute.arch.alloc_smem(Float32, THREADS // 32), THREADS // 32)
        total, index = Float32(self.identity), Int64(thread)
        while index < count:
            (word,) = ptx.load(source + (Int64(block) * count + index) * 4, 4)
            total = self.combine(total, word.bitcast(Float32))
            index += THREADS
        total = _across_lanes(total, self.combine, _LANE_BITS)
        if thread & 31 == 0:
            by_warp[thread >> 5] = total
        cute.arch.sync_threads()  # every warp's result is in place
        if thread == 0:
            for warp in cutlass.range_constexpr(1, THREADS // 32):
                total = self.combine(total, by_warp[warp])
            target = address + Int64(block // batches) * stride + Int64(block % batches) * batch_stride
            ptx.store(target, to_words([total], self.dtype), ITEMSIZE[self.dtype])
