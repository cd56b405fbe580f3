"""Past 48 MB of weights, small tiles launch with more shared memory than they use. Every schedule must stay exact."""

import pytest
import torch

from tests.gpu.support import small_integers

E4M3 = torch.float8_e4m3fn


def assert_exact(plans, expected, *args):
    out = expected.bfloat16()
    assert plans
    for plan in plans:
        assert torch.equal(plan(*args, out=out.fill_(torch.nan)), expected.bfloat16()), (plan.artifact, plan.schedule)


@pytest.mark.parametrize(("n", "k"), [(1544, 16392), (24584, 1032)])
def test_linear(kernels, n, k):
    x, weight = small_integers(13, k, dtype=torch.bfloat16), small_integers(n, k, dtype=torch.bfloat16)
    assert_exact(kernels.plans("linear", x, weight), x.double() @ weight.double().T, x, weight)


@pytest.mark.parametrize("scales", [((13, 1), (1, 3080)), ((13, 129), (129, 25))], ids=["row", "block"])
def test_scaled_gemm(kernels, scales):
    a, b = small_integers(13, 16400, dtype=E4M3), small_integers(3080, 16400, dtype=E4M3).T
    args = a, b, *(torch.full(shape, 0.5, device="cuda") for shape in scales)
    assert_exact(kernels.plans("scaled_gemm", *args), a.double() @ b.double() / 4, *args)


def test_grouped_gemm(kernels):
    a, b = small_integers(24, 2056, dtype=torch.bfloat16), small_integers(8, 1544, 2056, dtype=torch.bfloat16).mT
    offsets = torch.arange(3, 25, 3, dtype=torch.int32, device="cuda")
    expected = (a.double().view(8, 3, -1) @ b.double()).flatten(0, 1)
    assert_exact(kernels.plans("grouped_gemm", a, b, offsets), expected, a, b, offsets)
