"""An epilogue's rows, columns and device scalars: loaded ahead of the main loop, spread over a warp's lanes.

Loaded when needed, each would wait a microsecond behind the tiles that are in flight.
"""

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
            # Along Q, lanes take neighbouring elements, and `spread` hands them to the lanes that need them.
            first, end, stride = place.q + lane, place.q_end, matrix.q_stride
            offsets = [*range(0, self.steps * self.columns, 32)]
        elif matrix.p_stride is not None:
            # Along P, each lane takes those of its own rows.
            first, end, stride = place.p + (lane >> 2), place.p_end, matrix.p_stride
            offsets = [slab * self.pitch + p for slab in range(self.slabs) for p in range(0, self.rows, 8)]
        else:
            first, end, stride = Int32(0), Int32(1), Int64(0)
            offsets = [0]
        address = matrix.at(place.batch, first, first)
        count = ptx.select(matrix.address != 0, end - first, 0)
        words = []
        for offset in offsets:
            own = address + stride * offset if matrix.half is None else matrix.at(place.batch, first + offset)
            words += ptx.load(own, ITEMSIZE[dtype], when=count > offset)
        return words

    def of_step(self, matrix: Matrix, words: list[Int32], step: int) -> list[Int32]:
        """Those that one fragment needs."""
        slab, step = divmod(step, self.steps)
        if matrix.q_stride is not None:
            first, count = step * self.columns // 32, max(1, self.columns // 32)
        elif matrix.p_stride is not None:
            first, count = slab * (self.rows // 8), self.rows // 8
        else:
            return words
        return words[first : first + count]

    def spread(
        self, matrix: Matrix, dtype: str, words: list[Int32], fragment: Fragment, step: Int32 | int
    ) -> list[Float32]:
        """From a step's words, the value for each of the fragment's."""
        values = [to_floats(word, dtype)[0] for word in words]
        if matrix.q_stride is None:
            return [values[p // 8 if matrix.p_stride is not None else 0] for p, _ in fragment.offsets]
        # The lane that loaded this thread's first column.
        first = (step % self.steps * self.columns & 31) + (cute.arch.lane_idx() & 3) * 2
        by_column = {q: cute.arch.shuffle_sync(values[q // 32], first + q % 32) for p, q in fragment.offsets if p == 0}
        return [by_column[q] for _, q in fragment.offsets]
