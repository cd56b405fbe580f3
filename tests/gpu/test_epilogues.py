"""Expected values here are plain torch expressions, written apart from the table of operations."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

import cubinet
from tests.gpu.support import HALVES, assert_close, every_artifact, normal, small_integers

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
OPERATIONS = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: 2 - x - y,
    "mul": lambda x, y: 3 * x * y,
    "div": lambda x, y: 1 / x + x / y,
    "neg": lambda x, y: -x,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "abs": lambda x, y: x.abs(),
    "exp": lambda x, y: x.exp(),
    "tanh": lambda x, y: x.tanh(),
    "sigmoid": lambda x, y: x.sigmoid(),
    **{name: lambda x, y, f=f: f(x) for name, f in ACTIVATIONS.items() if name},
    "order": lambda x, y: 1.0 * (x < y) + 2 * (x <= y) + 4 * (x > y) + 8 * (x >= y),
    "equality": lambda x, y: 1.0 * (x == y) + 2 * (x != y),
    "logic": lambda x, y: torch.where((x > 0) & ~(y > 0) | (x < -1), x, -math.inf),
}


def both_families(kernels, a, b, **kwargs):
    plans = [plan for plan in kernels.plans("gemm", a, b, **kwargs) if not plan.repacks]
    assert {plan.artifact.family for plan in plans} == {"hopper", "warp"}
    return plans


@pytest.mark.parametrize("name", ["add_matrices", "add_rows", "add_columns", "add_scalars"])
def test_broadcasts_are_exact(kernels, name):
    for m, n in itertools.product((8, 488, 768), (8, 504, 768)):
        a, b, c = small_integers(3, m, 128), small_integers(3, 128, n), small_integers(3, m, n, largest=8)
        shapes = {
            "add_matrices": ((m, n), (3, m, n)),
            "add_rows": ((n,), (3, 1, n)),
            "add_columns": ((m, 1), (3, m, 1)),
        }
        x_shape, y_shape = shapes.get(name, (None, (3, 1, 1)))
        x = small_integers(*x_shape, largest=8) if x_shape else 0.5
        y = small_integers(*y_shape, dtype=torch.float32, largest=8)
        kwargs = {"epilogue": name, "operands": {"C": c, "x": x, "y": y}}
        expected = (a.double() @ b.double() + c + x + y).half()
        for plan in both_families(kernels, a, b, **kwargs):
            assert torch.equal(plan(a, b, **kwargs), expected), (plan.artifact.name, m, n)


@pytest.mark.parametrize("m", [1, 2, 40])
@pytest.mark.parametrize("name", ["add_matrices", "add_rows", "add_columns", "add_scalars"])
def test_batches_that_share_b_keep_their_own_operands(kernels, name, m):
    a, b, c = small_integers(5, m, 128), small_integers(128, 72), small_integers(5, m, 72, largest=8)
    shape = {"add_matrices": (m, 72), "add_rows": (1, 72), "add_columns": (m, 1), "add_scalars": (1, 1)}[name]
    for x_batches, y_batches in itertools.product((1, 5), repeat=2):
        x = 0.5 if name == "add_scalars" else small_integers(x_batches, *shape, largest=8)
        y = small_integers(y_batches, *shape, dtype=torch.float32, largest=8)
        kwargs = {"epilogue": name, "operands": {"C": c, "x": x, "y": y}}
        expected = (a.double() @ b.double() + c + x + y).half()
        for plan in every_artifact(kernels, "gemm", a, b, **kwargs):
            assert torch.equal(plan(a, b, **kwargs), expected), (plan.artifact.name, x_batches, y_batches)


@pytest.mark.parametrize("op", OPERATIONS)
def test_each_operation_with_nan_and_infinity(kernels, op):
    special = torch.tensor(
        [0.0, 1, -1, 1e-6, -0.19, 0.21, 30, -30, 100, -100, 1e20, -1e20, math.inf, -math.inf, math.nan]
    )
    x, y = normal(150, 200, dtype=torch.float32, scale=3), normal(150, 200, dtype=torch.float32)
    x[:15, :15], y[:15, :15] = special[:, None], special
    a, b = torch.zeros(150, 64, dtype=torch.float16, device="cuda"), small_integers(200, 64).T
    kwargs = {"epilogue": "any_operation", "operands": {"x": x, "y": y, "op": op}, "out_dtype": torch.float32}
    tolerance = {"div": 1e-3, "gelu": 1e-6, "gelu_tanh": 1e-6}.get(op, 1e-12)
    for plan in both_families(kernels, a, b, **kwargs):
        torch.testing.assert_close(
            plan(a, b, **kwargs), OPERATIONS[op](x, y), rtol=1e-5, atol=tolerance, equal_nan=True
        )


def test_extra_outputs_and_an_input_that_is_out(kernels):
    a, b = small_integers(2, 150, 256), small_integers(2, 204, 256).mT
    c = small_integers(2, 150, 204, dtype=torch.float32, largest=8)
    value = 0.5 * (a.float() @ b.float()) + c
    out, before, square = (
        c.clone(),
        torch.empty_like(c, dtype=torch.bfloat16),
        torch.empty(2, 204, 150, device="cuda").mT,
    )
    kwargs = {
        "epilogue": "extra_outputs",
        "operands": {"C": out, "alpha": 0.5, "before": before, "square": square},
        "out": out,
    }
    for plan in both_families(kernels, a, b, **kwargs):
        out.copy_(c), before.fill_(math.nan), square.fill_(math.nan)
        plan(a, b, **kwargs)
        assert (
            torch.equal(out, value.relu())
            and torch.equal(before, value.bfloat16())
            and torch.equal(square, value**2 + c)
        )


@pytest.mark.parametrize("per_batch", [True, False])
@pytest.mark.parametrize(("m", "n", "shift"), [(1, 4, 50.0), (37, 132, -50.0), (300, 1004, 50.0)])
def test_reductions(kernels, per_batch, m, n, shift):
    """The shift keeps every value to one side of zero, so a tail that leaked would win a max or a min."""
    a, b = normal(3, m, 256, dtype=torch.float16, scale=0.1), normal(3, n, 256, dtype=torch.float16).mT
    value, expected = a.double() @ b.double() + shift, {}
    for (name, reduce), (to, axes) in itertools.product(
        {"sum": torch.sum, "max": torch.amax, "min": torch.amin}.items(),
        {"row": (1,), "column": (2,), "all": (1, 2)}.items(),
    ):
        expected[f"{name}_{to}"] = (
            reduce(value, axes, keepdim=True) if per_batch else reduce(value, (0, *axes), keepdim=True)[0]
        )
    outputs = {name: torch.empty_like(each, dtype=torch.float32) for name, each in expected.items()}
    kwargs = {"epilogue": "reductions", "operands": outputs | {"shift": shift}, "out_dtype": torch.float32}
    for plan in both_families(kernels, a, b, **kwargs):
        runs = []
        for _ in range(2):
            for output in outputs.values():
                output.fill_(math.nan)
            plan(a, b, **kwargs)
            runs.append({name: output.clone() for name, output in outputs.items()})
        for name in outputs:
            assert_close(runs[0][name], expected[name])
            assert torch.equal(runs[0][name], runs[1][name])


def test_a_scalar_changes_without_a_new_plan(default):
    a, b, c = small_integers(64, 64), small_integers(64, 64).T, small_integers(64, 64)
    for alpha, beta in ((1, 0.5), (-2.0, 3)):
        found = default.gemm(a, b, epilogue="alpha_beta", operands={"alpha": alpha, "beta": beta, "C": c})
        assert torch.equal(found, alpha * (a @ b) + beta * c)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_factor_of_zero_drops_its_term(default, dtype, special):
    a, b = small_integers(72, 64, dtype=dtype), small_integers(136, 64, dtype=dtype).T
    c, product = small_integers(72, 136, dtype=dtype, largest=8), (a.double() @ b.double()).to(dtype)
    bad_a, bad_c = torch.full_like(a, special), torch.full_like(c, special)
    cases = [
        (a, {"alpha": 2.0, "beta": 0.0, "C": bad_c}, 2 * product),
        (a, {"alpha": 2.0, "beta": -0.0, "C": bad_c}, 2 * product),
        (a, {"alpha": 2.0, "beta": 0.5, "C": bad_c}, bad_c),
        (bad_a, {"alpha": 0.0, "beta": 0.5, "C": c}, c / 2),
        (bad_a, {"alpha": 0.0, "beta": 0.0, "C": bad_c}, torch.zeros_like(c)),
        (bad_a, {"alpha": 0.0, "beta": 1.0}, torch.zeros_like(c)),
    ]
    for left, operands, expected in cases:
        kwargs = {"epilogue": "alpha_beta", "operands": operands}
        for plan in every_artifact(default, "gemm", left, b, **kwargs):
            torch.testing.assert_close(plan(left, b, **kwargs), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
@pytest.mark.parametrize(("of_a", "of_b"), [(1e34, 1e-34), (1e-34, 1e34)])
def test_a_huge_scale_and_a_tiny_one_cancel(kernels, dtype, of_a, of_b):
    """Each sum is 2**18, which 1e34 alone takes past float32."""
    a, b = (torch.full((rows, 256), 32.0, device="cuda").to(dtype) for rows in (40, 136))
    scale_a, scale_b = torch.full((40, 1), of_a, device="cuda"), torch.full((1, 136), of_b, device="cuda")
    for plan in every_artifact(kernels, "scaled_gemm", a, b.T, scale_a, scale_b):
        found = plan(a, b.T, scale_a, scale_b)
        assert torch.equal(found, torch.full((40, 136), 2.0**18, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(default, dtype, activation):
    for rows, n, has_bias, has_residual, wide in itertools.product(
        [(), (5,), (2, 150), (2, 3, 4)], (520, 1001), *[(False, True)] * 3
    ):
        out_dtype = torch.float32 if wide else dtype
        x, weight = normal(*rows, 264, dtype=dtype), normal(n, 264, dtype=dtype, scale=0.1)
        bias = normal(n + 1, dtype=dtype)[1:] if has_bias else None
        residual = normal(*rows, n, dtype=out_dtype) if has_residual else None
        expected = ACTIVATIONS[activation](x.double() @ weight.double().T + (bias if has_bias else 0))
        found = default.linear(x, weight, bias, activation=activation, residual=residual, out_dtype=out_dtype)
        assert found.dtype == out_dtype
        assert_close(found, expected + (residual if has_residual else 0))


def test_linear_on_leading_axes_that_do_not_merge(default):
    weight = small_integers(72, 64)
    for x in (small_integers(6, 5, 64).transpose(0, 1), small_integers(4, 3, 5, 64).permute(2, 1, 0, 3)):
        residual = small_integers(x.shape[-2], 72)
        assert torch.equal(default.linear(x, weight, residual=residual), x @ weight.T + residual)


@pytest.mark.parametrize("m", [3, 1000])
def test_residual_in_place(default, m):
    x, weight, start = small_integers(m, 512), small_integers(776, 512), small_integers(m + 1, 776)
    hidden = start.clone()
    for plan in default.plans("linear", x, weight, residual=hidden[:m], out=hidden[:m]):
        hidden.copy_(start)
        assert torch.equal(plan(x, weight, residual=hidden[:m], out=hidden[:m]), x @ weight.T + start[:m])
    with pytest.raises(cubinet.ArgumentError, match="out overlaps residual"):
        default.linear(x, weight, residual=hidden[1:], out=hidden[:m])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_linear(default, dtype, activation):
    for rows, width in itertools.product([(1,), (2, 9), (700,)], (8, 328, 333)):
        x, weight = normal(*rows, 264, dtype=dtype), normal(2 * width, 264, dtype=dtype, scale=0.1)
        gate, up = (x.double() @ weight.double().T).chunk(2, -1)
        for plan in every_artifact(default, "gated_linear", x, weight, activation=activation):
            assert_close(plan(x, weight, activation=activation), ACTIVATIONS[activation](gate) * up)
