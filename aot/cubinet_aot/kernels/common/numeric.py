"""Element types, and conversions between float32 and packed words."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int16, Int32

from cubinet.format.dtypes import ITEMSIZE
from cubinet_aot.kernels.common import ptx

TYPES = {
    "int8": cutlass.Int8,
    "uint8": cutlass.Uint8,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int16": cutlass.Int16,
    "uint16": cutlass.Uint16,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "int32": cutlass.Int32,
    "uint32": cutlass.Uint32,
    "float32": cutlass.Float32,
    "int64": cutlass.Int64,
    "float64": cutlass.Float64,
    "uint64": cutlass.Uint64,
}
_NARROWING = {
    "float16": "cvt.rn.f16x2.f32",
    "bfloat16": "cvt.rn.bf16x2.f32",
    "float8_e4m3fn": "cvt.rn.satfinite.e4m3x2.f32",
    "float8_e5m2": "cvt.rn.satfinite.e5m2x2.f32",
}


def to_floats(word: Int32, dtype: str) -> list[Float32]:
    """The one or two values in a word."""
    if dtype == "float16":
        text = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }"
        return ptx.asm(text, word, results=[Float32] * 2, pure=True)
    words = [word << 16, word & -0x10000] if dtype == "bfloat16" else [word]
    return [bits.bitcast(Float32) for bits in words]


def to_words(values: Sequence[Float32 | Int32], dtype: str) -> list[Int32]:
    """Values rounded to `dtype` and packed, first in the low bits."""
    if ITEMSIZE[dtype] == 4:
        return [value.bitcast(Int32) for value in values]
    result = Int32 if ITEMSIZE[dtype] == 2 else Int16
    pairs = [
        Int32(ptx.compute(_NARROWING[dtype], result, values[min(i + 1, len(values) - 1)], values[i]))
        for i in range(0, len(values), 2)
    ]
    return pairs if result is Int32 else join(pairs, 2)


def join(pieces: Sequence[Int32], size: int) -> list[Int32]:
    """Pack pieces of `size` bytes, each in the low bits of its own word."""
    if size >= 4 or len(pieces) == 1:
        return list(pieces)
    pattern = 0x40 if size == 1 else 0x5410
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return join([ptx.compute("prmt.b32", Int32, low, high, pattern) for low, high in pairs], size * 2)


def element(words: Sequence[Int32], index: int, size: int) -> list[Int32]:
    """The inverse of `join`, for one piece. Its unused high bits are left as they fall."""
    word, byte = divmod(index * size, 4)
    return [words[word] >> (8 * byte)] if byte else list(words[word : word + max(1, size // 4)])
