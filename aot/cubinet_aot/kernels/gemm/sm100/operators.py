"""Puts our entry in front of a GEMM from `nvidia-cutlass-operators`. The design is fixed, so a plan chooses nothing."""

import pkgutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE, nbytes
from cubinet.format.schema import Schedule, Variant
from cubinet_aot.errors import BuildError
from cubinet_aot.families.units import VECTOR
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.common.entry import Stream
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm.operands import Gemm, Operands

# These kernels lay tile columns along the grid's y and batches along its z, which end at 65535.
_MOST_PER_LAUNCH = 32768
_BARRIERS = 1024
_GEMMS = "cutlass.operators.providers.cutedsl.gemm"


@contextmanager
def _tolerant() -> Iterator[None]:
    """Warnings fail a build, and the package uses parts of the DSL that are deprecated."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _imported(name: str) -> Any:
    """A class of the package, which has no types to check against."""
    # The package imports all its kernels at once, and this one, unused here, needs a torch that workers lack.
    sys.modules.setdefault(unused := f"{_GEMMS}.sm107_dense_blockscaled_gemm", ModuleType(unused))
    with _tolerant():
        return pkgutil.resolve_name(f"{_GEMMS}.implementations.{name}")


class OperatorsGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        design = self.design
        if design.schedule == "tiled":
            types = (TYPES[operand.dtype] for operand in (self.left, self.right, self.out))
            self.foreign = _imported("sm80_tensorop_gemm_impl:Sm80TensorOpGemmKernel")(*types, Float32)
        else:
            # With cluster launch control the hardware deals out the tiles, so no count of SMs is compiled in.
            self.foreign = _imported("sm100_persistent_impl:PersistentDenseGemmKernel")(
                acc_dtype=Float32,
                use_2cta_instrs=design.two_cta,
                mma_tiler_mn=(self.tile_m, self.tile_n),
                cluster_shape_mn=design.cluster[:2],
                use_tma_store=True,
                persistent_tile_scheduler_type=_imported("operator_helpers:PersistentTileSchedulerType").CLC,
                epilogue_op=lambda values: values,
            )
        self.kernel = self.foreign.kernel

    @cute.jit
    def launch(self, operands: Operands, config: Schedule, stream: Stream) -> None:
        """One launch, unless the problem is too large for a grid."""
        most_columns = _MOST_PER_LAUNCH * self.tile_q
        for batch_part in cutlass.range(ceil_div(operands.extents.batches, _MOST_PER_LAUNCH), unroll=1):
            for column_part in cutlass.range(ceil_div(operands.extents.q, most_columns), unroll=1):
                self._launch_part(operands, batch_part * _MOST_PER_LAUNCH, column_part * most_columns, stream)

    def _launch_part(self, operands: Operands, batch: Int32, column: Int32, stream: Stream) -> None:
        a, b, out, extents = operands.left, operands.right, operands.out, operands.extents
        batches = cutlass.min(extents.batches - batch, _MOST_PER_LAUNCH)
        m, k = extents.p, extents.k
        n = cutlass.min(extents.q - column, _MOST_PER_LAUNCH * self.tile_q)
        b_strides = (None, b.p_stride) if self.k_major.right else (b.q_stride, None)
        tensors = (
            _tensor(self.left.dtype, a.at(batch, None), (batches, m, k), (a.batch_stride, a.p_stride, None)),
            _tensor(self.right.dtype, b.at(batch, column), (batches, k, n), (b.batch_stride, *b_strides)),
            _tensor(
                self.out.dtype, out.at(batch, None, column), (batches, m, n), (out.batch_stride, out.p_stride, None)
            ),
        )
        with _tolerant():
            self.foreign(*tensors, stream)
        self.shared_memory = self._shared_memory()

    def _shared_memory(self) -> int:
        """Once it is traced, the kernel has settled its design. That must be the one in the metadata."""
        foreign, design = self.foreign, self.design
        if design.schedule == "tiled":
            built = foreign.cta_tiler, foreign.num_stages
            beside_stages = 0
        else:
            built = foreign.mma_tiler, foreign.num_ab_stage
            beside_stages = _BARRIERS + cute.size_in_bytes(foreign.c_dtype, foreign.c_smem_layout_staged)
        if built != (planned := (design.tile, design.stages)):
            raise BuildError(f"nvidia-cutlass-operators built the tile and stages {built}, and {planned} were planned")
        stage = nbytes(self.left.dtype, self.tile_p * self.tile_k) + nbytes(self.right.dtype, self.tile_q * self.tile_k)
        blocks = 2 if design.two_cta else 1
        return design.stages * stage // blocks + beside_stages


def _tensor(dtype: str, address: Int64, shape: tuple[Int32, ...], strides: tuple[Int64 | None, ...]) -> cute.Tensor:
    """`strides` are in bytes, and None along the lines. They stay Int64, which makes the kernel's offsets so."""
    size = ITEMSIZE[dtype]
    steps = tuple(1 if stride is None else cute.assume(stride // size, divby=VECTOR // size) for stride in strides)
    pointer = cute.make_ptr(TYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=VECTOR)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=steps))
