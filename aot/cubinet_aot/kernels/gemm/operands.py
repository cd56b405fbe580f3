"""The entry of a GEMM: its arguments, and what they mean along a kernel's own axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cubinet.dtypes import ITEMSIZE
from cubinet.schema import Schedule, Variant
from cubinet_aot.kernels.entry import fake_tensor
from cubinet_aot.kernels.gemm.epilogue import Epilogue, EpilogueArguments
from cubinet_aot.kernels.gemm.fragment import Matrix


class Extents(NamedTuple):
    """`p` and `q` are those of the product; with a gate, `out` is half as long along N."""

    batches: Int32
    p: Int32
    q: Int32
    k: Int32
    out_p: Int32
    out_q: Int32


class Operands(NamedTuple):
    """`left` is (P, K) and `right` is (Q, K)."""

    left: Matrix
    right: Matrix
    out: Matrix
    extents: Extents
    epilogue: EpilogueArguments


class Gemm:
    """What the GEMM families share on the host. A family supplies `launch`."""

    epilogue: Epilogue

    def __init__(self, variant: Variant) -> None:
        self.variant, self.design = variant, variant.design
        self.gated = variant.epilogue is not None and variant.epilogue.gated
        self.tile_p, self.tile_q = self.oriented(*self.design.tile[:2])
        self.tile_k = self.design.tile[2]
        self.left, self.right = self.oriented(variant.operands["a"], variant.operands["b"])
        layouts = variant.operands["a"].layout != "column", variant.operands["b"].layout != "row"
        self.left_k_major, self.right_k_major = self.oriented(*layouts)
        self.out = variant.operands["out"]

    def oriented(self, along_m: Any, along_n: Any) -> tuple[Any, Any]:
        """A pair in (P, Q) order."""
        return (along_n, along_m) if self.design.swap else (along_m, along_n)

    def fake_arguments(self) -> list[Any]:
        a, b, out = (self.variant.operands[name].multiple for name in ("a", "b", "out"))
        multiples = 1, max(a[0], out[0]), max(b[1], out[1]), max(a[1], b[0])
        batches, m, n, k = (cute.sym_int(divisibility=multiple) for multiple in multiples)
        width = cute.sym_int(divisibility=out[1]) if self.gated else n
        shapes = {"a": (batches, m, k), "b": (batches, k, n), "out": (batches, m, width)}
        tensors = [fake_tensor(self.variant.operands[name], shape) for name, shape in shapes.items()]
        fixed, changing = self.epilogue.fake_arguments()
        integers = (*[Int64(0)] * len(Schedule._fields), *fixed)
        return [*tensors, integers, make_fake_stream(), *[Int64(0)] * 3, *changing]

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        integers: Sequence[Int64],
        stream: Any,
        out_offset: Int64,
        a_offset: Int64,
        b_offset: Int64,
        *operands: Any,
    ) -> None:
        """See "The entry" in docs/bundle.md."""
        batches, m, k = a.shape
        schedule = Schedule(*[Int32(value) for value in integers[: len(Schedule._fields)]])
        arguments = self.epilogue.arguments(integers[len(schedule) :], operands, out.shape)
        sides = self._matrix("a", a, a_offset, False), self._matrix("b", b, b_offset, True)
        extents = Extents(batches, *self.oriented(m, b.shape[2]), k, *self.oriented(m, out.shape[2]))
        result = self._matrix("out", out, out_offset, self.design.swap)
        if cutlass.min(batches, m, out.shape[2]) > 0:
            self.launch(Operands(*self.oriented(*sides), result, extents, arguments), schedule, stream)
            self.epilogue.fold_reductions(arguments, out.shape, stream)

    def _matrix(self, name: str, tensor: cute.Tensor, offset: Int64, transposed: bool) -> Matrix:
        batch, *strides = (
            Int64(stride) * ITEMSIZE[self.variant.operands[name].dtype] for stride in tensor.stride
        )
        return Matrix(tensor.iterator.toint() + offset, batch, *(strides[::-1] if transposed else strides))

    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        raise NotImplementedError
