"""The bits of a pad value, against torch."""

import math
import random

import pytest
import torch

from cubinet import ArgumentError
from cubinet.format.dtypes import ITEMSIZE
from cubinet.ops.copy.pad import pad_bits

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


def torch_bits(value, dtype):
    tensor = torch.tensor([value], dtype=getattr(torch, dtype))
    return int.from_bytes(bytes(tensor.view(torch.uint8).tolist()), "little")


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_as_in_torch(dtype):
    generator, limits = random.Random(dtype), torch.finfo(getattr(torch, dtype))
    smallest = limits.tiny * limits.eps
    values = [0.0, 1, 0.1, limits.max, limits.tiny, smallest, smallest / 2, smallest * 1.5, 1 + limits.eps / 2]
    # Few bits make many ties, and are exact in the float32 through which torch rounds.
    exponents = range(round(math.log2(smallest)) - 14, round(math.log2(limits.max)) - 13)
    values += [math.ldexp(generator.randrange(4096), generator.choice(exponents)) for _ in range(500)]
    for value in (*values, *(-float(value) for value in values)):
        assert pad_bits(value, dtype) == torch_bits(value, dtype), value


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity(dtype):
    for value in [math.nan] if dtype == "float8_e4m3fn" else [math.nan, math.inf, -math.inf]:
        assert pad_bits(value, dtype) == torch_bits(value, dtype)


def test_a_bare_exponent():
    for value in (1, 2.0**-127, 2.0**127, 0.25, 5.0, 7.0, 1.5, 3.0, math.nan):
        assert pad_bits(value, "float8_e8m0fnu") == torch_bits(value, "float8_e8m0fnu"), value


@pytest.mark.parametrize("dtype", [name for name in ITEMSIZE if "int" in name])
def test_integers_are_exact_to_their_limits(dtype):
    limits = torch.iinfo(getattr(torch, dtype))
    for value in (limits.min, limits.max, 0, 7):
        assert pad_bits(value, dtype) == torch_bits(value, dtype)
    assert pad_bits(7.0, dtype) == 7
    for value in (limits.min - 1, limits.max + 1, 0.5, math.nan, math.inf):
        with pytest.raises(ArgumentError, match=f"not in the range of {dtype}"):
            pad_bits(value, dtype)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bool", 2),
        ("bool", -1),
        ("float16", 65520.0),
        ("bfloat16", -3.4e38),
        ("float32", 1e39),
        pytest.param("float64", 10**400, id="float64"),
        ("float8_e4m3fn", 465),
        ("float8_e4m3fn", math.inf),
        ("float8_e5m2", 61440.0),
        *(("float8_e8m0fnu", value) for value in (0.0, -1.0, math.inf, 2.0**128)),
    ],
)
def test_a_value_out_of_range_is_refused(dtype, value):
    with pytest.raises(ArgumentError, match=f"not in the range of {dtype}"):
        pad_bits(value, dtype)
