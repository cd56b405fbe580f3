"""Merged axes must move the same bytes as the copy that they came from."""

import itertools
import random

import pytest

from cubinet.format.schema import Axis
from cubinet.format.view import View
from cubinet.ops.copy.axes import merged_axes, runs
from cubinet.ops.copy.problem import CopyProblem
from cubinet.torch.tensors import view_of
from tests.support import meta, random_view


def moves(axes, width):
    """For each byte written, the byte read; None is padding."""
    found = {}
    for index in itertools.product(*(range(axis.extent) for axis in axes)):
        source, target = (sum(i * axis[side] for i, axis in zip(index, axes, strict=True)) for side in (2, 3))
        is_inside = all(i < axis.source_extent for i, axis in zip(index, axes, strict=True))
        found.update({target + byte: source + byte if is_inside else None for byte in range(width)})
    return found


@pytest.mark.parametrize("seed", range(4))
def test_merging_widening_and_splitting_into_runs_keep_every_byte(seed):
    generator, seen = random.Random(seed), set()
    for _ in range(300):
        shape, dtype = generator.choices([0, *[1, 2, 3, 4] * 8], k=generator.randint(0, 4)), meta().dtype
        larger = [extent + generator.choice([0, 0, 0, 0, 1, 2]) for extent in shape]
        kept = [generator.choice([extent] * 9 + [1]) for extent in shape]
        tensors = random_view(generator, larger, dtype), random_view(generator, kept, dtype).expand(shape)
        if 0 in larger:
            continue
        out, source = map(view_of, tensors, ("out", "src"))
        plain = zip(larger, shape, source.strides, out.strides, strict=True)
        expected = moves([Axis(extent, own, 2 * read, 2 * written) for extent, own, read, written in plain], 2)
        problem = CopyProblem({"out": out, "src": source}, pad=0)
        assert moves(problem.axes, 2) == expected, (source, out)
        seen.add(len(problem.axes) < sum(extent > 1 for extent in larger) and "merged")
        if alternative := problem.alternative():
            assert moves(alternative[0].axes, alternative[0].sizes[0]) == expected, (source, out)
            seen.add("widened")
        if parts := runs(problem.axes):
            assert moves([axis for part in parts for axis in part], 2) == expected, (source, out)
            seen.add("split")
    assert seen >= {"merged", "widened", "split"}


@pytest.mark.parametrize(
    ("source", "extents"),
    [
        (meta(2, 3, 4, 5), [120]),
        (meta(2, 1, 4, 1), [8]),
        (meta(2, 3, 4, 5).permute(0, 2, 3, 1), [3, 20, 2]),
        (meta(2, 3, 4, 6)[..., :5], [5, 24]),
        (meta(5).expand(2, 3, 5), [5, 6]),
    ],
)
def test_axes_merge_as_far_as_they_can(source, extents):
    axes = merged_axes(view_of(source, "src"), View.dense(source.shape, "bfloat16"))
    assert [axis.extent for axis in axes] == extents
