"""Deterministic reductions: each warp writes partial results, and a second kernel folds them in order.

A reduction's workspace is float32, shaped (kept values, batch, partial results).
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import to_words
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment
from cubinet_aot.kernels.gemm.epilogue.graph import Primitives

THREADS = 128
_OPERATORS: dict[str, tuple[Any, float]] = {
    "sum": (lambda x, y: x + y, 0.0),
    "max": (Primitives.maximum, -math.inf),
    "min": (Primitives.minimum, math.inf),
}


class Partials(NamedTuple):
    """A reduction's workspace."""

    address: Int64
    batches: Int64
    count: Int64  # partial results for each kept value in each batch


def _across_lanes(value: Float32, combine: Any, distances: tuple[int, ...]) -> Float32:
    for distance in distances:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def write_partials(
    partials: Partials, reduce: str, fragment: Fragment, values: list[Float32], *, keep_p: bool, keep_q: bool
) -> None:
    """Fold a warp's piece along the axes that are not kept."""
    combine, identity = _OPERATORS[reduce]
    place, lane = fragment.place, cute.arch.lane_idx()
    folded: dict[int, Float32] = {}
    for (p, q), value, inside in zip(fragment.offsets, values, fragment.inside(), strict=True):
        kept, value = p * keep_p + q * keep_q, ptx.select(inside, value, identity)
        folded[kept] = combine(folded[kept], value) if kept in folded else value

    down, across = Int64(place.p // fragment.rows), Int64(place.q // fragment.columns)
    if keep_p:
        first, end, part, distances = fragment.p, place.p_end, across, (1, 2)
    elif keep_q:
        first, end, part, distances = fragment.q, place.q_end, down, (4, 8, 16)  # type: ignore[assignment]
    else:
        part = down * Int64((place.q_end - 1) // fragment.columns + 1) + across
        first, end, distances = Int32(0), Int32(1), (1, 2, 4, 8, 16)  # type: ignore[assignment]
    writes = (lane & sum(distances) == 0) & (place.p < place.p_end) & (place.q < place.q_end)
    for kept, value in folded.items():
        index = (Int64(first + kept) * partials.batches + Int64(place.batch)) * partials.count + part
        total = to_words([_across_lanes(value, combine, distances)], "float32")
        ptx.store(partials.address + index * 4, total, 4, when=writes & (end - first > kept))


class Fold:
    """The second kernel: one block for each value of the result."""

    def __init__(self, reduce: str, dtype: str) -> None:
        self.combine, self.identity = _OPERATORS[reduce]
        self.dtype = dtype

    @cute.jit
    def __call__(
        self, partials: Partials, kept: Int64, address: Int64, batch_stride: Int64, stride: Int64, stream: Any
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
            total = self.combine(total, ptx.load(source + (Int64(block) * count + index) * 4, 4)[0].bitcast(Float32))
            index += THREADS
        total = _across_lanes(total, self.combine, (1, 2, 4, 8, 16))
        if thread & 31 == 0:
            by_warp[thread >> 5] = total
        cute.arch.sync_threads()
        if thread == 0:
            for warp in cutlass.range_constexpr(1, THREADS // 32):
                total = self.combine(total, by_warp[warp])
            target = address + Int64(block // batches) * stride + Int64(block % batches) * batch_stride
            ptx.store(target, to_words([total], self.dtype), ITEMSIZE[self.dtype])
