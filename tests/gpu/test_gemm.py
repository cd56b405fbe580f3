import itertools
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cubinet
from tests.gpu.support import HALVES, assert_close, every_artifact, laid_out, normal, small_integers

LAYOUTS = ("row", "column")


@pytest.mark.parametrize(
    ("m", "n", "k", "batch"), [(256, 512, 1024, (1,)), (256, 512, 64, (1,)), (256, 512, 64, (2,)), (256, 512, 128, ())]
)
def test_exact_on_small_integers(default, m, n, k, batch):
    a, b = small_integers(*batch, m, k), small_integers(*batch, k, n)
    expected = (a.double() @ b.double()).half()
    assert torch.equal(default.gemm(a, b), expected)
    for plan in every_artifact(default, "gemm", a, b):
        assert torch.equal(plan(a, b), expected), plan.artifact.name


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layouts", [*itertools.product(LAYOUTS, repeat=3)], ids="-".join)
def test_hopper_serves_every_layout_and_output(kernels, dtype, layouts):
    for batch, out_dtype in itertools.product([(), (3,)], [dtype, torch.float32]):
        a, b = (
            laid_out(normal(*batch, 200, 136, dtype=dtype), layouts[0]),
            laid_out(normal(*batch, 136, 328, dtype=dtype), layouts[1]),
        )
        out = laid_out(torch.full((*batch, 200, 328), torch.nan, dtype=out_dtype, device="cuda"), layouts[2])
        plan = next(
            p
            for p in every_artifact(kernels, "gemm", a, b, out=out)
            if p.artifact.design.store == "tma" and not p.repacks
        )
        assert plan(a, b, out=out) is out
        assert_close(out, a.double() @ b.double())


def test_float16_accumulation_only_on_request(default):
    a, b = normal(256, 4096, dtype=torch.float16), normal(4096, 256, dtype=torch.float16)
    expected = a.double() @ b.double()
    assert_close(default.gemm(a, b), expected)
    assert default.plan("gemm", a, b, accumulator=torch.float16).artifact.accumulator == "float16"
    rough = default.gemm(a, b, accumulator=torch.float16)
    assert_close(rough, expected, 3e-2)
    assert not torch.equal(rough, default.gemm(a, b))


def test_float32_keeps_full_precision_unless_tf32_is_allowed(default):
    a, b = normal(1024, 1024, dtype=torch.float32), normal(1024, 1024, dtype=torch.float32)
    expected = a.double() @ b.double()
    errors = [((default.gemm(a, b, tf32=tf32) - expected).norm() / expected.norm()).item() for tf32 in (False, True)]
    assert errors[0] < 1e-6 and 1e-5 < errors[1] < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float32_keeps_every_bit_and_every_infinity(default, layout):
    a = normal(70, 520, dtype=torch.float32) * torch.logspace(-44, 30, 520, device="cuda")
    order = torch.randperm(520, device="cuda")
    b = laid_out(torch.eye(520, device="cuda")[:, order], layout)
    a[3, 7], a[40, 519] = torch.inf, torch.nan
    expected = a[:, order]
    expected[[3, 40]] = torch.nan
    expected[3, order == 7] = torch.inf
    plans = default.plans("gemm", a, b)
    assert {plan.artifact.family for plan in plans} == {"hopper", "warp"}
    for plan in plans:
        torch.testing.assert_close(plan(a, b), expected, rtol=0, atol=0, equal_nan=True)


def test_tf32_rounds_its_inputs_to_the_nearest(default):
    a, b = torch.full((70, 64), 1 - 2**-13, device="cuda"), torch.eye(64, device="cuda").T
    plans = [plan for plan in every_artifact(default, "gemm", a, b, tf32=True) if plan.artifact.precision == "tf32"]
    assert {plan.artifact.family for plan in plans} == {"hopper", "warp"}
    for plan in plans:
        assert (plan(a, b, tf32=True) == 1).all(), plan.artifact.name


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float16])
@pytest.mark.parametrize("layouts", [*itertools.product(LAYOUTS, repeat=2)], ids="-".join)
def test_warp_family_at_narrow_and_wide_access(kernels, dtype, layouts):
    low, high = {torch.uint8: (0, 256), torch.int8: (-128, 128), torch.float16: (-4, 5)}[dtype]
    a, b = (laid_out(torch.randint(low, high, (64, 64), device="cuda").to(dtype), layout) for layout in layouts)
    plans = [plan for plan in kernels.plans("gemm", a, b) if plan.artifact.family == "warp" and not plan.repacks]
    assert {2, 16} <= {plan.artifact.operands["a"].alignment for plan in plans}
    for plan in plans:
        found = plan(a, b)
        assert found.dtype == {torch.uint8: torch.uint32, torch.int8: torch.int32}.get(dtype, dtype)
        assert torch.equal(found.double(), a.double() @ b.double()), plan.artifact.name


@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 255), (torch.int8, -128)])
def test_integer_sums_wrap(default, dtype, value):
    k = 140_000
    a, b = (
        torch.full((16, k), value, dtype=dtype, device="cuda"),
        torch.full((64, k), value, dtype=dtype, device="cuda").T,
    )
    for plan in every_artifact(default, "gemm", a, b):
        assert (plan(a, b).view(torch.int32).long() % 2**32 == value * value * k % 2**32).all(), plan.artifact.name


def random_view(rng, shape, dtype, fill=None):
    """Some order of axes, with steps, padding and an offset, among NaNs."""
    strides, reach, is_tidy = [0] * len(shape), rng.choice([1, 1, 1, 2, 3]), rng.random() < 0.5
    for axis in sorted(range(len(shape)), key=lambda axis: rng.random() - axis / 2):
        strides[axis] = reach
        reach = -(-reach * shape[axis] // 8) * 8 if is_tidy else reach * shape[axis] + rng.randrange(4)
    offset = rng.choice([0, 8]) if is_tidy else rng.randrange(9)
    memory = torch.full((offset + reach + 8,), torch.nan, dtype=dtype, device="cuda")
    view = memory.as_strided(shape, strides, offset)
    if fill is not None:
        view.copy_(fill)
    return view, memory


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_strides_and_offsets_never_miss(default, seed):
    rng = random.Random(seed)
    for _ in range(100):
        dtype = rng.choice([*HALVES, torch.float32])
        m, n, k = (
            rng.choice([1, 2, rng.randrange(1, 70), rng.randrange(1, 1400), 8 * rng.randrange(1, 90)]) for _ in range(3)
        )
        batch = rng.choice([(), (), (1,), (rng.randrange(2, 5),)])
        a_batch, b_batch = rng.choice([(batch, batch), (batch, ()), ((), batch)])
        a, _ = random_view(rng, (*a_batch, m, k), dtype, normal(*a_batch, m, k))
        b, _ = random_view(rng, (*b_batch, k, n), dtype, normal(*b_batch, k, n))
        out, memory = random_view(rng, (*batch, m, n), rng.choice([dtype, torch.float32]))
        default.gemm(a, b, out=out)
        assert_close(out, a.double() @ b.double())
        assert (~memory.isnan()).sum() == out.numel()


def test_broadcast_inputs_and_any_stride_on_a_single_element_axis(default):
    row, weight = normal(1, 256), normal(512, 256)
    cases = [
        (row.expand(300, 256), weight.T),
        (normal(300, 256), row.T.expand(256, 512)),
        (normal(1, 40, 256).expand(3, 40, 256), normal(3, 512, 256).mT),
        (normal(3, 48, 256)[:, :40], weight.T),
        (normal(5, 1, 256), weight.T.expand(5, 256, 512)),
        (row.as_strided((1, 1, 256), (3, 7, 1)), weight.T),
        (normal(300, 1).expand(300, 256), weight.T),
    ]
    for a, b in cases:
        for plan in every_artifact(default, "gemm", a, b):
            assert_close(plan(a, b), a.double() @ b.double())


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (0, 0, 0), (5, 7, 0), (256, 512, 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_empty_extents(default, shape, dtype):
    m, n, k = shape
    a, b, out = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(m, n, dtype=dtype)
    assert torch.equal(default.gemm(a, b, out=out), a @ b)
    assert default.gemm(a.expand(0, m, k), b).shape == (0, m, n)
    bias = normal(n, dtype=dtype)
    assert torch.equal(default.linear(a, b.T, bias, activation="relu"), bias.relu().expand(m, n))


def test_tensors_past_two_billion_elements(default):
    rows = 2**31 // 64 + 1000
    a, b = torch.empty(rows, 64, dtype=torch.float16, device="cuda").random_(-1, 2), small_integers(64, 64).T
    out = torch.empty_like(a)
    for family in ("hopper", "warp"):
        artifact = default.find("gemm", a, b, where=lambda each, family=family: each.family == family)[0]
        default.plan("gemm", a, b, out=out, artifact=artifact)(a, b, out=out.fill_(torch.nan))
        for part in (slice(0, 2000), slice(-2000, None)):
            assert torch.equal(out[part], a[part] @ b)


def test_more_batches_than_a_grid_axis_holds(default):
    a, b = small_integers(70_000, 8, 16), small_integers(70_000, 8, 16).mT
    for plan in every_artifact(default, "gemm", a, b):
        assert torch.equal(plan(a, b), a @ b), plan.artifact.name


def test_a_plan_made_from_fake_tensors_runs_on_real_ones(default):
    with FakeTensorMode():
        fakes = [torch.empty(shape, dtype=torch.float16, device="cuda") for shape in ((256, 128), (128, 512))]
    plan, a, b = default.plan("gemm", *fakes), small_integers(256, 128), small_integers(128, 512)
    assert torch.equal(plan(a, b), a @ b)
    with pytest.raises(cubinet.ArgumentError, match="the plan was made for"):
        plan(a[:128], b)
    with pytest.raises(cubinet.ArgumentError, match="the plan was made for b"):
        plan(a, laid_out(b, "column"))
    with pytest.raises(cubinet.ArgumentError, match="aligned to 16"):
        plan(small_integers(256 * 128 + 1)[1:].view(256, 128), b)
    with pytest.raises(cubinet.ArgumentError, match="no memory of its own"):
        default.gemm(*fakes)


@pytest.mark.parametrize("op", ["gemm", "copy"])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(kernels, op):
    inputs, saved = [normal(64, 64)] * (2 if op == "gemm" else 1), normal(64, 64)
    loss = (normal(64, 64).requires_grad_() * saved).sum()
    getattr(kernels, op)(*inputs, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(getattr(kernels, op)(*inputs, out=torch.empty_like(saved)), saved)
