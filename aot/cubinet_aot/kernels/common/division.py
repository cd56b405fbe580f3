"""Integer division by values that are known only at run time."""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64, cute


def ceil_div(value: Int32, divisor: Int32 | int) -> Int32:
    """For values up to the type's limit, where `value + divisor` would overflow. Zero gives zero."""
    return value // divisor + Int32(value % divisor != 0)


def log2(power_of_two: int) -> int:
    """For a shift in place of a division, which on signed integers would also pay to round towards zero."""
    return power_of_two.bit_length() - 1


class Divisor(NamedTuple):
    """Divides by a multiplication. Both numbers must be below 2^31; make it on the host."""

    value: Int32
    reciprocal: Int64  # 2^63 / value, rounded up

    @staticmethod
    def of(value: Int32 | Int64) -> "Divisor":
        return Divisor(Int32(value), Int64(Uint64(1 << 63) // Uint64(value) + Uint64(1)))

    def divmod(self, dividend: Int32) -> tuple[Int32, Int32]:
        doubled = Uint64(Uint32(dividend << 1))
        quotient = Int32(cute.arch.mul_hi(doubled, Uint64(self.reciprocal)))
        return quotient, dividend - quotient * self.value
