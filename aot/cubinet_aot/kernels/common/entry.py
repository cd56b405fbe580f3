"""What entries have in common: fake arguments made from metadata, and division by run-time values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64, cute
from cutlass.cute.runtime import make_fake_tensor

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.numeric import TYPES


def fake_tensor(operand: Operand, shape: Sequence[Any]) -> cute.Tensor:
    """A tensor with the layout and alignment of `operand`. The exported entry checks them."""
    step = operand.alignment // ITEMSIZE[operand.dtype]
    strides = [cute.sym_int64(divisibility=step) for _ in shape]
    if operand.layout != "any":
        strides[-1 if operand.layout == "row" else -2] = 1
    return make_fake_tensor(TYPES[operand.dtype], tuple(shape), tuple(strides), assumed_align=operand.alignment)


def ceil_div(value: Any, divisor: Any) -> Any:
    """For values up to the type's limit, where `value + divisor` would overflow. Zero gives zero."""
    return value // divisor + Int32(value % divisor != 0)


class Divisor(NamedTuple):
    """Divides by a multiplication. Both numbers must be below 2^31; make it on the host."""

    value: Int32
    reciprocal: Int64

    @staticmethod
    def of(value: Int32 | Int64) -> "Divisor":
        return Divisor(Int32(value), Int64(Uint64(1 << 63) // Uint64(value) + Uint64(1)))

    def divmod(self, dividend: Int32) -> tuple[Int32, Int32]:
        quotient = Int32(ptx.compute("mul.hi.u64", Int64, Int64(Uint32(dividend << 1)), self.reciprocal))
        return quotient, dividend - quotient * self.value
