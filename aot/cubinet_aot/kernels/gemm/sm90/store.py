"""Sends staged fragments to global memory by TMA."""

from typing import TypeVar

from cutlass import Int32, Int64, Numeric, cute

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix
from cubinet_aot.kernels.gemm.epilogue.staging import ROWS, Staging
from cubinet_aot.kernels.gemm.sm90 import tma

T = TypeVar("T")
_STORE = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$0, {$2, $3, $4}], [$1];"


class TmaStaging(Staging):
    """A warp fills its buffers in turn, so that it writes one while TMA reads the others."""

    def _inner_first(self, along_p: T, along_q: T) -> tuple[T, T]:
        return (along_p, along_q) if self.transposed else (along_q, along_p)

    def describe(self, out: Matrix, batches: Int32, rows: Int32, columns: Int32) -> tma.TensorMap:
        """On the host. A box is one fragment."""
        extents = (*self._inner_first(rows, columns), batches)
        box = (*self._inner_first(ROWS, self.columns), 1)
        _, line_stride = self._inner_first(out.p_stride, out.q_stride)
        return tma.describe(out.address, TYPES[self.dtype], extents, (line_stride, out.batch_stride), box)

    @cute.jit
    def store_by_tma(
        self, buffers: Int32, out_map: Int64, fragment: Fragment, values: list[Numeric], step: Int32 | int
    ) -> None:
        """Needs a 16-byte aligned output. The steps of a tile must be a multiple of the buffers."""
        buffer, place = buffers + step % self.buffers * self.buffer_bytes, fragment.place
        # TMA must have read this buffer's last fragment. Only the lane that sent it can tell, so all wait for that one.
        cute.arch.cp_async_bulk_wait_group(self.buffers - 1, read=True)
        cute.arch.sync_warp()
        self.fill(buffer, values)
        # TMA reads through the async proxy, so each lane fences its own writes before one lane sends them all.
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            ptx.asm(_STORE, out_map, buffer, *self._inner_first(place.p, place.q), place.batch)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def store_in_group(
        self, buffers: Int32, out_map: Int64, out: Matrix, fragment: Fragment, values: list[Numeric], step: Int32 | int
    ) -> None:
        """TMA clips only at the end of the tensor, so it cannot take the last rows of a group."""
        if fragment.place.p_end - fragment.place.p >= ROWS:
            self.store_by_tma(buffers, out_map, fragment, values, step)
        else:
            Fragment.store(fragment, out, self.dtype, values)
            cute.arch.cp_async_bulk_commit_group()  # an empty one: the wait for a buffer counts one for each step

    def wait_until_read(self) -> None:
        """Call before the block exits and gives up its shared memory."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
