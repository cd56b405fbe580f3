import itertools
import math
import random

import pytest
import torch

import cubinet
from cubinet.format.dtypes import ITEMSIZE
from tests.gpu.support import bits, every_artifact

DTYPES = [getattr(torch, name) for name in ITEMSIZE]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
VIEWS = [
    *(((length,), (step,), (0,)) for length in (128, 225) for step in (1, 2)),
    *(
        ((side, side), steps, order)
        for side in (128, 192)
        for steps in itertools.product((1, 2), repeat=2)
        for order in ((0, 1), (1, 0))
    ),
    *(
        (shape, (1, 1, step), order)
        for shape in ((4, 128, 128), (2, 192, 192))
        for step in (1, 2)
        for order in ((0, 1, 2), (2, 1, 0), (2, 0, 1))
    ),
]


def noise(shape, dtype):
    """Every bit pattern, NaNs too."""
    count = math.prod(shape) * dtype.itemsize
    return (
        torch.randint(0, 2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, device="cuda")
        .view(dtype)
        .view(shape)
    )


def check_everywhere(kernels, src, memory, view, expected=None, **kwargs):
    """Copy to `view(memory)` with each artifact; all else in `memory` must stay. Returns the artifacts."""
    before, wanted = bits(memory).clone(), bits(memory).clone()
    view(wanted).copy_(bits(src if expected is None else expected))
    plans = every_artifact(kernels, "copy", src, out=view(memory), **kwargs)
    for plan in plans:
        bits(memory).copy_(before)
        plan(src, out=view(memory), **kwargs)
        assert torch.equal(bits(memory), wanted), (plan.artifact.name, src.shape, src.stride(), view(memory).stride())
    return [plan.artifact for plan in plans]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_stepped_and_permuted_views(kernels, dtype):
    used = []
    for shape, steps, order in VIEWS:

        def view(tensor, steps=steps, order=order):
            return tensor[tuple(slice(None, None, step) for step in steps)].permute(order)

        src = view(noise(shape, dtype))
        used += check_everywhere(kernels, src, noise(shape, dtype), view)
        used += check_everywhere(kernels, src, noise(src.shape, dtype), lambda whole: whole)
        used += check_everywhere(kernels, noise(src.shape, dtype), noise(shape, dtype), view)
    assert len({artifact.design.tile for artifact in used if artifact.family == "transpose"}) >= 2


def pad_values(dtype):
    if dtype == torch.float8_e8m0fnu:
        return [1.0, 0.25, 5.0, math.nan]
    if dtype.is_floating_point:
        return [0.0, -0.0, math.nan, 0.1, -3] + [math.inf, -math.inf] * (dtype != torch.float8_e4m3fn)
    return [0.0, True] if dtype == torch.bool else [0, -0.0, 7, torch.iinfo(dtype).min, torch.iinfo(dtype).max]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding(kernels, dtype):
    for src in (noise((63, 63), dtype), noise((63, 63), dtype).T):
        for pad in pad_values(dtype):
            value = (
                torch.tensor(pad, dtype=torch.float64).to(dtype)
                if dtype.is_floating_point
                else torch.tensor(int(pad), dtype=dtype)
            )
            expected = bits(value.cuda()).expand(64, 64).clone()
            expected[:63, :63] = bits(src)
            if math.isnan(pad):
                filled = kernels.copy(src, out=noise((64, 64), dtype), pad=pad)
                assert filled.cpu().double()[63].isnan().all()
                expected[63], expected[:, 63] = bits(filled)[63, 63], bits(filled)[63, 63]
            check_everywhere(kernels, src, noise((64, 64), dtype), lambda whole: whole, expected, pad=pad)
        check_everywhere(kernels, src, noise((64, 64), dtype), lambda whole: whole[:63, :63])
        with pytest.raises(cubinet.ArgumentError, match="needs pad="):
            kernels.copy(src, out=noise((64, 64), dtype))


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("target", FLOATS + FLOAT8, ids=str)
def test_casts_equal_torch_on_every_kind_of_value(default, source, target):
    src = (
        noise((512, 512), source)
        if source == torch.float32
        else torch.arange(2**18, device="cuda").short().view(source).view(512, 512)
    )
    limit = torch.finfo(target).max if target in FLOAT8 else math.inf
    for view in (src, src.T, src[1:, 3:], src[::2, ::3].T):
        expected = view.to(target) if limit == math.inf else view.float().clamp(-limit, limit).to(target)
        for plan in every_artifact(default, "copy", view, out_dtype=target):
            found = plan(view, out_dtype=target)
            assert found.is_contiguous() and torch.equal(found.float().isnan(), view.isnan())
            assert ((bits(found) == bits(expected)) | (view.isnan() & (target in FLOAT8))).all(), plan.artifact.name


def random_layout(rng, shape, *, may_broadcast):
    """The size of a buffer, and a function that takes a view of this shape of it."""
    strides, reach, is_tidy = [0] * len(shape), rng.choice([1, 1, 1, 2]), rng.random() < 0.6
    for axis in rng.sample(range(len(shape)), len(shape)):
        if not (may_broadcast and rng.random() < 0.1):
            strides[axis], reach = reach, reach * max(1, shape[axis]) + (0 if is_tidy else rng.choice([0, 1, 16]))
    offset = 0 if is_tidy else rng.randrange(17)
    return (offset + reach + 16,), lambda buffer: buffer.as_strided(shape, strides, offset)


@pytest.mark.parametrize("seed", range(4))
def test_random_views_with_casts_and_padding(kernels, seed):
    rng = random.Random(seed)
    for _ in range(150):
        shape = [rng.choice([1, 2, 3, 4, 7, 16, 32, 48, 67, 256, 1000]) for _ in range(rng.randrange(9))]
        while math.prod(shape) > 500_000:
            shape[shape.index(max(shape))] //= 2
        pad = rng.choice([None, None, 2.0])
        own = [rng.choice([extent, extent, rng.randrange(extent + 1)]) if pad else extent for extent in shape]
        is_cast = rng.random() < 0.3
        source = rng.choice(FLOATS if is_cast else [torch.uint8, torch.int16, torch.float32, torch.int64])
        target = rng.choice(FLOATS + FLOAT8) if is_cast else source
        size, view = random_layout(rng, own, may_broadcast=True)
        src = view(torch.randn(size, device="cuda").to(source) if is_cast else noise(size, source))
        expected = bits(torch.full(shape, 2.0, device="cuda").to(target))
        expected[tuple(map(slice, own))] = bits(src.to(target))
        size, view = random_layout(rng, shape, may_broadcast=False)
        check_everywhere(kernels, src, noise(size, target), view, expected, pad=pad)


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 8, 24, 64])
def test_few_channels(kernels, channels):
    for dtype, side in itertools.product([torch.uint8, torch.float16, torch.float32, torch.int64], (37, 96)):
        planar, interleaved = (2, channels, side, side), (2, side, side, channels)
        used = check_everywhere(
            kernels, noise(planar, dtype).permute(0, 2, 3, 1), noise(interleaved, dtype), lambda x: x
        )
        used += check_everywhere(
            kernels, noise(interleaved, dtype).permute(0, 3, 1, 2), noise(planar, dtype), lambda x: x
        )
        assert {"interleave", "deinterleave"} <= {artifact.design.schedule for artifact in used}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
def test_transposes_whose_rows_start_anywhere_in_a_sector(kernels, dtype):
    for offset, (rows, columns) in itertools.product((0, 1, 31), ((257, 131), (255, 144), (3, 300), (512, 5))):
        src = noise((offset + rows * columns,), dtype)[offset:].view(rows, columns).T
        for extra in (0, 7):
            expected = bits(noise((columns + extra, rows + extra), dtype)).zero_()
            expected[:columns, :rows] = bits(src)

            def view(memory, shape=expected.shape, offset=offset):
                return memory.as_strided(shape, (shape[1] + 2, 1), offset)

            used = check_everywhere(kernels, src, noise((200_000,), dtype), view, expected, pad=0)
            assert "shear" in {artifact.family for artifact in used}


def test_past_two_billion_elements(default):
    src = (
        torch.empty(46_400 * 46_400 // 8, dtype=torch.int64, device="cuda").random_().view(torch.uint8).view(46_400, -1)
    )
    out = torch.empty_like(src)
    for view, target in ((src.view(-1)[1:], out.view(-1)[:-1]), (src.T, out)):
        for plan in every_artifact(default, "copy", view, out=target):
            plan(view, out=target.zero_())
            assert torch.equal(target[:4096], view[:4096]) and torch.equal(target[-4096:], view[-4096:]), (
                plan.artifact.name
            )


def test_empty_and_overlapping_copies(default):
    x = noise((8, 8), torch.float32)
    assert default.copy(x[:0]).shape == (0, 8)
    assert (default.copy(torch.empty(0, 3, device="cuda"), out=x, pad=1.5) == 1.5).all()
    with pytest.raises(cubinet.ArgumentError, match="out overlaps src"):
        default.copy(x.T, out=x)
