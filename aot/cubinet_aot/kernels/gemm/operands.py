"""The entry of a GEMM: its arguments, and what they mean along a kernel's own axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Schedule, Variant
from cubinet_aot.kernels.common.entry import fake_tensor
from cubinet_aot.kernels.gemm.epilogue.finish import Epilogue, EpilogueArguments
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix


class Extents(NamedTuple):
    """`p` and `q` are those of the product; with a gate, `out` is half as long along N."""

    batches: Int32
    groups: Int32  # the batches of B
    p: Int32
    q: Int32
    k: Int32
    out_p: Int32
    out_q: Int32


class Groups(NamedTuple):
    """Where each group's rows end: `count` int32 values, `stride` bytes apart."""

    address: Int64
    stride: Int64
    count: Int32
    band: Int32


class Scales(NamedTuple):
    """Block scales, as (batch, M, K block) and (batch, K block, N block)."""

    a: Matrix
    b: Matrix


class Operands(NamedTuple):
    """`left` is (P, K) and `right` is (Q, K)."""

    left: Matrix
    right: Matrix
    out: Matrix
    extents: Extents
    groups: Any
    scales: Any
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
        groups = cute.sym_int() if self.variant.grouped else batches
        shapes = {"a": (batches, m, k), "b": (groups, k, n), "out": (batches, m, width)}
        tensors = [fake_tensor(self.variant.operands[name], shape) for name, shape in shapes.items()]
        fixed, changing = self.epilogue.fake_arguments()
        grouped, scaled = self.variant.grouped, self.variant.block_scaled
        integers = (*[Int64(0)] * (len(Schedule._fields) + grouped + 6 * scaled), *fixed)
        return [*tensors, integers, make_fake_stream(), *[Int64(0)] * (3 + grouped + 2 * scaled), *changing]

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
        schedule, decoded = self._decode(a, b, out, list(integers), [out_offset, a_offset, b_offset, *operands])
        if cutlass.min(*out.shape, *b.shape) > 0:
            self.launch(decoded, schedule, stream)
            self.epilogue.fold_reductions(decoded.epilogue, out.shape, stream)

    def _decode(
        self, a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, integers: list[Int64], changing: list[Any]
    ) -> tuple[Schedule, Operands]:
        schedule = Schedule(*[Int32(integers.pop(0)) for _ in Schedule._fields])
        result = self._matrix("out", out, changing.pop(0), self.design.swap)
        sides = self._matrix("a", a, changing.pop(0), False), self._matrix("b", b, changing.pop(0), True)
        (batches, m, k), (count, _, n) = a.shape, b.shape
        extents = Extents(batches, count, *self.oriented(m, n), k, *self.oriented(m, out.shape[2]))
        groups = scales = None
        if self.variant.grouped:
            groups = Groups(changing.pop(0), integers.pop(0) * 4, count, Int32(schedule.band))
        if self.variant.block_scaled:
            scales = Scales(*(Matrix(changing.pop(0), *(integers.pop(0) * 4 for _ in range(3))) for _ in "ab"))
        epilogue = self.epilogue.arguments(integers, changing, out.shape)
        return schedule, Operands(*self.oriented(*sides), result, extents, groups, scales, epilogue)

    def _matrix(self, name: str, tensor: cute.Tensor, offset: Int64, transposed: bool) -> Matrix:
        batch, *strides = (Int64(stride) * ITEMSIZE[self.variant.operands[name].dtype] for stride in tensor.stride)
        return Matrix(tensor.iterator.toint() + offset, batch, *(strides[::-1] if transposed else strides))

    def launch(self, operands: Operands, schedule: Schedule, stream: Any) -> None:
        raise NotImplementedError
