"""Puts our entry in front of a GEMM from `nvidia-cutlass-operators`. The design is fixed, so the schedule is unused."""

import pkgutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from msgspec.structs import replace

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Schedule, Variant
from cubinet_aot.errors import BuildError
from cubinet_aot.kernels.common.entry import ceil_div
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm.epilogue.finish import Epilogue
from cubinet_aot.kernels.gemm.operands import Gemm, Operands

# These kernels lay tile columns along the grid's y and batches along its z, which end at 65535.
_SLAB = 32768
_BARRIERS = 1024
_GEMMS = "cutlass.operators.providers.cutedsl.gemm"


@contextmanager
def _tolerant() -> Iterator[None]:
    """Warnings fail a build, and the package uses parts of the DSL that are deprecated."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _imported(name: str) -> Any:
    # The package imports all its kernels at once, and this one, unused here, needs a torch that workers lack.
    sys.modules.setdefault(unused := f"{_GEMMS}.sm107_dense_blockscaled_gemm", ModuleType(unused))
    with _tolerant():
        return pkgutil.resolve_name(f"{_GEMMS}.implementations.{name}")


class OperatorsGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        design, element = self.design, TYPES[self.left.dtype]
        # It finishes no fragment; the entry only asks it for its arguments, and there are none.
        self.epilogue = Epilogue(replace(variant, design=replace(design, fragment=(16, 8))), 1, 8, 16)
        if design.schedule == "tiled":
            self.foreign = _imported("sm80_tensorop_gemm_impl:Sm80TensorOpGemmKernel")(
                element, element, element, Float32
            )
        else:
            # With cluster launch control the hardware deals out the tiles, so no count of SMs is compiled in.
            self.foreign = _imported("sm100_persistent_impl:PersistentDenseGemmKernel")(
                acc_dtype=Float32,
                use_2cta_instrs=design.two_cta,
                mma_tiler_mn=design.tile[:2],
                cluster_shape_mn=design.cluster[:2],
                use_tma_store=True,
                persistent_tile_scheduler_type=_imported("operator_helpers:PersistentTileSchedulerType").CLC,
                epilogue_op=lambda values: values,
            )
        self.kernel = self.foreign.kernel

    @cute.jit
    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        """One launch, unless the problem is too large for a grid."""
        for batch_slab in cutlass.range(ceil_div(operands.extents.batches, _SLAB), unroll=1):
            for column_slab in cutlass.range(ceil_div(operands.extents.q, _SLAB * self.tile_q), unroll=1):
                self._launch_slab(operands, batch_slab * _SLAB, column_slab * (_SLAB * self.tile_q), stream)

    def _launch_slab(self, operands: Operands, batch: Int32, column: Int32, stream: Any) -> None:
        extents, (a, b, out) = operands.extents, operands[:3]
        batches, n = cutlass.min(extents.batches - batch, _SLAB), cutlass.min(extents.q - column, _SLAB * self.tile_q)
        b_strides = (None, b.p_stride) if self.right_k_major else (b.q_stride, None)
        tensors = (
            self._tensor(a.at(batch, None), (batches, extents.p, extents.k), (a.batch_stride, a.p_stride, None)),
            self._tensor(b.at(batch, column), (batches, extents.k, n), (b.batch_stride, *b_strides)),
            self._tensor(out.at(batch, None, column), (batches, extents.p, n), (out.batch_stride, out.p_stride, None)),
        )
        with _tolerant():
            self.foreign(*tensors, stream)
        self.shared_memory = self._shared_memory()

    def _tensor(self, address: Int64, shape: tuple[Int32, ...], strides: tuple[Any, ...]) -> cute.Tensor:
        """`strides` are in bytes, and None along the lines. They stay Int64, which makes the kernel's offsets so."""
        size = ITEMSIZE[self.left.dtype]
        steps = tuple(1 if stride is None else cute.assume(stride // size, divby=16 // size) for stride in strides)
        pointer = cute.make_ptr(TYPES[self.left.dtype], address, cutlass.AddressSpace.gmem, assumed_align=16)
        return cute.make_tensor(pointer, cute.make_layout(shape, stride=steps))

    def _shared_memory(self) -> int:
        """Once it is traced, the kernel has settled its design. That must be the one in the metadata."""
        foreign, design, size = self.foreign, self.design, ITEMSIZE[self.left.dtype]
        if design.schedule == "tiled":
            built, rest = (foreign.cta_tiler, foreign.num_stages), 0
        else:
            built = foreign.mma_tiler, foreign.num_ab_stage
            rest = _BARRIERS + cute.size_in_bytes(foreign.c_dtype, foreign.c_smem_layout_staged)
        if built != (planned := (design.tile, design.stages)):
            raise BuildError(f"nvidia-cutlass-operators built the tile and stages {built}, and {planned} were planned")
        return design.stages * (self.tile_p + self.tile_q) * self.tile_k * size // (1 + design.two_cta) + rest
