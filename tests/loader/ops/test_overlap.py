"""Overlap between views, against listing every byte."""

import itertools
import random

import pytest

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.view import View
from cubinet.ops.overlap import overlaps, overlaps_itself


def small_view(generator):
    rank, dtype = generator.randint(0, 4), generator.choice(["uint8", "float16", "float32"])
    return View.of(generator.choices([0, *[1, 2, 3, 4] * 5], k=rank), generator.choices(range(20), k=rank), dtype)


def bytes_of(view, start=0):
    size = ITEMSIZE[view.dtype]
    indices = itertools.product(*map(range, view.shape))
    return [start + sum(map(int.__mul__, index, view.strides)) * size + i for index in indices for i in range(size)]


@pytest.mark.parametrize("seed", range(3))
def test_two_views(seed):
    generator, outcomes = random.Random(seed), set()
    for _ in range(2000):
        first, second = small_view(generator), small_view(generator)
        distance = generator.randint(-second.span - 2, first.span + 2)
        outcomes.add(expected := not set(bytes_of(first)).isdisjoint(bytes_of(second, distance)))
        assert overlaps(first, second, distance) == expected, (first, second, distance)
    assert outcomes == {True, False}


@pytest.mark.parametrize("seed", range(3))
def test_one_view(seed):
    generator, outcomes = random.Random(seed), set()
    for _ in range(2000):
        used = bytes_of(view := small_view(generator))
        outcomes.add(expected := len(set(used)) < len(used))
        assert overlaps_itself(view) == expected, view
    assert outcomes == {True, False}


@pytest.mark.parametrize(("column", "expected"), [(4095, True), (4096, False), (8192, False), (8193, True)])
def test_column_slices_of_a_large_buffer(column, expected):
    third = View.of((64, 100_000, 4096), (100_000 * 12288, 12288, 1), "bfloat16")
    assert overlaps(third, third, 2 * column) == expected
