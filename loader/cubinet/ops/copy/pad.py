"""The bits of a pad value in any dtype."""

import math
from fractions import Fraction
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import BITS


class _Format(NamedTuple):
    mantissa: int  # its width in bits
    bias: int
    largest: int  # the bits of the largest finite value; infinity, if there is one, comes next
    nan: int


_FORMATS = {
    "float64": _Format(mantissa=52, bias=1023, largest=0x7FEFFFFFFFFFFFFF, nan=0x7FF8000000000000),
    "float32": _Format(mantissa=23, bias=127, largest=0x7F7FFFFF, nan=0x7FC00000),
    "bfloat16": _Format(mantissa=7, bias=127, largest=0x7F7F, nan=0x7FC0),
    "float16": _Format(mantissa=10, bias=15, largest=0x7BFF, nan=0x7E00),
    "float8_e5m2": _Format(mantissa=2, bias=15, largest=0x7B, nan=0x7F),
    "float8_e4m3fn": _Format(mantissa=3, bias=7, largest=0x7E, nan=0x7F),
    "float8_e8m0fnu": _Format(mantissa=0, bias=127, largest=0xFE, nan=0xFF),
}


def pad_bits(value: int | float, dtype: str) -> int:
    """Floats round to nearest, ties to even. Integers must be exact."""
    bits = _float_bits(value, dtype) if dtype in _FORMATS else _integer_bits(value, dtype)
    if bits is None:
        raise ArgumentError(f"pad={value!r} is not in the range of {dtype}")
    return bits


def _float_bits(value: int | float, dtype: str) -> int | None:
    # `value` may be an integer too large for a float, which `math.isnan` and `math.isinf` would refuse.
    form = _FORMATS[dtype]
    if value != value:
        return form.nan
    is_negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    sign = is_negative << (BITS[dtype] - 1)
    if abs(value) == math.inf:
        infinity = form.largest + 1
        return None if infinity == form.nan else sign | infinity

    # Exact arithmetic, since going through a wider float would round twice.
    magnitude = abs(Fraction(value))
    # ⌊log2⌋, because the denominator is a power of two.
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length() if magnitude else -form.bias
    if form.mantissa == 0:
        # A bare exponent has no sign, no zero and no subnormals.
        if value <= 0 or exponent < -form.bias:
            return None
    else:
        exponent = max(exponent, 1 - form.bias)  # subnormals are spaced as the smallest normal numbers are
    spacing = Fraction(2) ** (exponent - form.mantissa)
    significand = round(magnitude / spacing)
    # The significand's leading one, and any carry from rounding, add to the exponent's field.
    bits = ((exponent + form.bias - 1) << form.mantissa) + significand
    return sign | bits if bits <= form.largest else None


def _integer_bits(value: int | float, dtype: str) -> int | None:
    count = 2 if dtype == "bool" else 2 ** BITS[dtype]
    lowest = -count // 2 if dtype.startswith("int") else 0
    if not lowest <= value < lowest + count or value != int(value):
        return None
    return int(value) % count  # two's complement
