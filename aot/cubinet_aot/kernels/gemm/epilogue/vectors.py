"""An epilogue's rows, columns and device scalars: loaded ahead of the main loop, spread over a warp's lanes.

Loaded when needed, each would wait a microsecond behind the tiles that are in flight.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import to_floats
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix, Place


class Vectors:
    """For a warp with `slabs` of `rows`, `pitch` apart, each finished in `steps` of `columns`."""

    def __init__(self, slabs: int, rows: int, pitch: int, steps: int, columns: int) -> None:
        self.slabs, self.rows, self.pitch, self.steps, self.columns = slabs, rows, pitch, steps, columns

    def load(self, matrix: Matrix, dtype: str, place: Place) -> list[Int32]:
        """The bits as they are: converting them would wait for them. An absent operand reads as zero."""
        lane = cute.arch.lane_idx()
        if matrix.q_stride is not None:
            first, end, stride = place.q + lane, place.q_end, matrix.q_stride
            steps = [*range(0, self.steps * self.columns, 32)]
        elif matrix.p_stride is not None:
            first, end, stride = place.p + (lane >> 2), place.p_end, matrix.p_stride
            steps = [slab * self.pitch + p for slab in range(self.slabs) for p in range(0, self.rows, 8)]
        else:
            first, end, stride, steps = Int32(0), Int32(1), Int64(0), [0]
        address, count = matrix.at(place.batch, first, first), ptx.select(matrix.address != 0, end - first, 0)
        return [ptx.load(address + stride * step, ITEMSIZE[dtype], when=count > step)[0] for step in steps]

    def of_step(self, matrix: Matrix, words: list[Int32], step: int) -> list[Int32]:
        """Those that one fragment needs."""
        slab, step = divmod(step, self.steps)
        if matrix.q_stride is not None:
            return words[step * self.columns // 32 :][: max(1, self.columns // 32)]
        count = self.rows // 8
        return words if matrix.p_stride is None else words[slab * count :][:count]

    def spread(self, matrix: Matrix, dtype: str, words: list[Int32], fragment: Fragment, step: Any) -> list[Float32]:
        """From a step's words, the value for each of the fragment's."""
        values = [to_floats(word, dtype)[0] for word in words]
        if matrix.q_stride is None:
            return [values[p // 8 if matrix.p_stride is not None else 0] for p, _ in fragment.offsets]
        first = (step % self.steps * self.columns & 31) + (cute.arch.lane_idx() & 3) * 2
        by_column = {q: cute.arch.shuffle_sync(values[q // 32], first + q % 32) for p, q in fragment.offsets if p == 0}
        return [by_column[q] for _, q in fragment.offsets]
