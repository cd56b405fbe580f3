"""The bits of a pad value in any dtype."""

import math
from fractions import Fraction
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import ITEMSIZE


class _Format(NamedTuple):
    mantissa: int
    bias: int
    largest: int  # the bits of the largest finite value; infinity, if there is one, comes next
    nan: int


_FORMATS = {
    "float64": _Format(52, 1023, 0x7FEFFFFFFFFFFFFF, 0x7FF8000000000000),
    "float32": _Format(23, 127, 0x7F7FFFFF, 0x7FC00000),
    "bfloat16": _Format(7, 127, 0x7F7F, 0x7FC0),
    "float16": _Format(10, 15, 0x7BFF, 0x7E00),
    "float8_e5m2": _Format(2, 15, 0x7B, 0x7F),
    "float8_e4m3fn": _Format(3, 7, 0x7E, 0x7F),
    "float8_e8m0fnu": _Format(0, 127, 0xFE, 0xFF),
}


def _float_bits(value: int | float, dtype: str) -> int | None:
    form = _FORMATS[dtype]
    if value != value:
        return form.nan
    is_negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    sign = is_negative << (8 * ITEMSIZE[dtype] - 1)
    if abs(value) == math.inf:
        return sign | form.largest + 1 if form.largest + 1 != form.nan else None
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length() if size else -form.bias
    if form.mantissa == 0:
        # A bare exponent has no sign, no zero and no subnormals.
        if value <= 0 or exponent < -form.bias:
            return None
    else:
        exponent = max(exponent, 1 - form.bias)
    steps = round(size / Fraction(2) ** (exponent - form.mantissa))
    bits = ((exponent + form.bias - 1) << form.mantissa) + steps
    return sign | bits if bits <= form.largest else None


def _integer_bits(value: int | float, dtype: str) -> int | None:
    count = 2 if dtype == "bool" else 256 ** ITEMSIZE[dtype]
    lowest = -count // 2 if dtype.startswith("int") else 0
    return int(value) % count if lowest <= value < lowest + count and value == int(value) else None


def pad_bits(value: int | float, dtype: str) -> int:
    """Floats round to nearest, ties to even. Integers must be exact."""
    bits = (_float_bits if dtype in _FORMATS else _integer_bits)(value, dtype)
    if bits is None:
        raise ArgumentError(f"pad={value!r} is not in the range of {dtype}")
    return bits
