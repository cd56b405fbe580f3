"""The weight formats. A new one is a class here, and its place in `FORMATS`."""

from __future__ import annotations

from types import ModuleType

from cubinet.format.weights.base import Encoded, Given, Pairs, Piece, WeightFormat, Word, both

_BFLOAT16_BIAS = 127


class _Integer(WeightFormat):
    """A code in the mantissa of 2 ** mantissa makes that number plus the code, so a subtraction converts it."""

    def blank(self, pairs: Pairs) -> int:
        return pairs.power_of_two(pairs.mantissa)


class Int4(_Integer):
    name, bits, values_dtype = "int4", 4, "uint8"
    group_sizes = (128, 64, 32, None)
    takes_zeros = has_tags = True  # a group's tag is its zero point
    largest_code = 15
    pieces = tuple((Piece(0, -4 * pair, 0x000F),) for pair in range(4))
    widening_cost = 11

    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        assert given.scales is not None
        zeros = torch.full_like(given.scales, 8) if given.zeros is None else given.zeros
        return Encoded(given.values, given.scales, zeros)

    def prepare(self, tag: Word, pairs: Pairs) -> Word:
        return tag * both(1) + self.blank(pairs)

    def value(self, pair: Word, prepared: Word, pairs: Pairs) -> Word:
        return pairs.subtract(pair, prepared)


class Int8(_Integer):
    name, bits, values_dtype = "int8", 8, "int8"
    group_sizes = (None, 128, 64, 32)
    pieces = tuple((Piece(pair // 2, -8 * (pair % 2), 0x00FF),) for pair in range(4))
    widening_cost = 18

    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        assert given.scales is not None
        return Encoded(given.values.view(torch.uint8), given.scales)

    def value(self, pair: Word, prepared: None, pairs: Pairs) -> Word:
        # A bfloat16's mantissa holds only the low seven bits. The eighth counts -128, and alone it adds 128.
        return pairs.subtract(pair & ~both(0x80), pair & ~both(0x7F))


class _SmallFloat(WeightFormat):
    """A code has its sign, exponent and mantissa where a bfloat16 has them, so only its exponent's bias differs."""

    exponent_bias: int

    def value(self, pair: Word, prepared: Word | None, pairs: Pairs) -> Word:
        if pairs.dtype == "float16":
            pair = pairs.merge(pair << 3, both(0x3FF8), pair & both(0x8000))  # its mantissa is three bits longer
        if prepared is not None:
            return pairs.multiply(pair, prepared)
        # Subnormal codes are subnormal before this too, so it is right for them.
        shortfall = pairs.bias - self.exponent_bias
        return pairs.multiply(pair, pairs.power_of_two(shortfall)) if shortfall else pair


class Float8(_SmallFloat):
    name, bits, values_dtype = "float8_e4m3fn", 8, "float8_e4m3fn"
    group_sizes = (None, 128, 64, 32)
    takes_blocks = True
    exponent_bias = 7
    # In each word one pair is in place, and another fills the bits around it.
    pieces = tuple(
        pieces
        for word in range(2)
        for pieces in ((Piece(word, 0, 0x87F0),), (Piece(word, 4, 0x80F0), Piece(word, -4, 0x0700)))
    )
    widening_cost = 14

    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        assert given.scales is not None
        bits = given.values.view(torch.uint8).int()
        return Encoded((bits & 0x80) << 8 | (bits & 0x7F) << 4, given.scales)


class Mxfp4(_SmallFloat):
    """A group's scale is a power of two, so it joins the multiplication that converts a code.

    It is kept as a share of its row's largest, which a float16 has the range for. The tag is the factor's exponent.
    """

    name, bits, values_dtype = "mxfp4", 4, "uint8"
    scale_dtypes = ("float8_e8m0fnu",)
    group_sizes = (32,)
    largest_code = 15
    has_tags, scales_sums = True, False
    exponent_bias = 1
    pieces = (
        *((Piece(0, left, 0x81C0),) for left in (0, 3, 6)),
        (Piece(0, 1, 0x8000), Piece(0, -3, 0x0180), Piece(0, -7, 0x0040)),
    )
    widening_cost = 17

    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        assert given.scales is not None
        bits, largest = given.values.int(), given.scales.amax(1, keepdim=True)
        below = torch.frexp(largest).exponent - torch.frexp(given.scales).exponent
        tags = (2 * _BFLOAT16_BIAS - self.exponent_bias - below).clamp(min=0)
        return Encoded((bits & 8) << 12 | (bits & 7) << 6, largest, tags)

    def prepare(self, tag: Word, pairs: Pairs) -> Word:
        if pairs.bias != _BFLOAT16_BIAS:
            tag = pairs.at_least_zero(tag - 2 * (_BFLOAT16_BIAS - pairs.bias))
        return tag * both(1 << pairs.mantissa)


class Float12(_SmallFloat):
    """A bfloat16 divided by a power of two for each row, after which it needs only four bits of exponent."""

    name, bits, values_dtype = "float12", 12, "bfloat16"
    scale_dtypes = ()
    group_sizes = (None,)
    exponent_bias = 15
    # Three pairs are in place, and the fourth fills the gaps in their exponents.
    pieces = (
        *((Piece(word, 0, 0x87FF),) for word in range(3)),
        (Piece(0, -11, 0x000F), Piece(1, -7, 0x00F0), Piece(2, -3, 0x0700), Piece(2, 1, 0x8000)),
    )
    widening_cost = 15

    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        values = given.values.float()
        exponent_bits = values.abs().amax(1, keepdim=True).view(torch.int32) & 0x7F800000
        scales = exponent_bits.view(torch.float32).clamp(min=2.0**-126)  # the row's largest becomes 1 to 2
        rebiased = values / scales * 2.0 ** (self.exponent_bias - _BFLOAT16_BIAS)
        return Encoded(rebiased.bfloat16().view(torch.int16).int() & 0xFFFF, scales)


FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Int4(), Int8(), Float8(), Mxfp4(), Float12())}
