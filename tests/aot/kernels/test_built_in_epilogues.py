"""What the built-in graphs give for extreme values. They are evaluated in float32, as a kernel does."""

import math

import pytest
import torch

from cubinet.epilogue.built_in import BUILT_IN
from cubinet.torch.reference import evaluate

FINITE = torch.arange(-6.0, 6.0).reshape(3, 4)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 1.0]).expand(3, 4)


def result(name, product, **operands):
    return evaluate(BUILT_IN[name].trace(), product, operands)["out"]


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_beta_of_zero_drops_c(zero):
    assert torch.equal(result("alpha_beta", FINITE, alpha=2.0, beta=zero, C=SPECIAL), 2 * FINITE)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_an_alpha_of_zero_drops_the_product(zero):
    assert torch.equal(result("alpha_beta", SPECIAL, alpha=zero, beta=0.5, C=FINITE), FINITE / 2)
    assert torch.equal(result("alpha_beta", SPECIAL, alpha=zero, beta=0.5), torch.zeros(3, 4))
    assert torch.equal(result("alpha_beta", SPECIAL, alpha=zero, beta=zero, C=SPECIAL), torch.zeros(3, 4))


def test_other_factors_let_nan_and_infinity_through():
    for product, c in ((FINITE, SPECIAL), (SPECIAL, FINITE)):
        found = result("alpha_beta", product, alpha=2.0, beta=0.5, C=c)
        torch.testing.assert_close(found, 2 * product + c / 2, equal_nan=True)
    assert result("alpha_beta", FINITE, alpha=math.nan, beta=1.0, C=FINITE).isnan().all()
    assert result("alpha_beta", FINITE, alpha=1.0, beta=math.nan, C=FINITE).isnan().all()


@pytest.mark.parametrize(("of_a", "of_b"), [(1e34, 1e-34), (1e-34, 1e34)])
@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_a_huge_scale_and_a_tiny_one_cancel(of_a, of_b, size):
    found = result("scaled", FINITE * size, scale_a=torch.full((3, 1), of_a), scale_b=torch.full((4,), of_b))
    torch.testing.assert_close(found, FINITE * size, rtol=1e-6, atol=0)
