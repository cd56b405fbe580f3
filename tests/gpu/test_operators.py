"""What the adapter adds to the package's kernel. test_artifacts.py covers tails and guard bytes."""

import pytest
import torch

from tests.gpu.support import laid_out, small_integers

pytestmark = pytest.mark.parametrize("layout", ["column", "row"])


def product(kernels, a, b, **kwargs):
    plans = [plan for plan in kernels.plans("gemm", a, b, **kwargs) if plan.artifact.family == "operators"]
    return min(plans, key=lambda plan: plan.repacks)(a, b, **kwargs)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 8), (8, 8)),
        ((3, 130, 72), (72, 136)),
        ((70_000, 2, 8), (70_000, 8, 8)),  # more batches than a grid has
        ((2, 8), (8, 2**22 + 136)),  # more columns than one launch takes
    ],
)
def test_extreme_shapes(kernels, layout, a_shape, b_shape):
    a, b = small_integers(*a_shape), laid_out(small_integers(*b_shape), layout)
    assert torch.equal(product(kernels, a, b).cpu().float(), a.cpu().float() @ b.cpu().float())


def test_no_depth_gives_zeros(kernels, layout):
    out = torch.ones(130, 136, dtype=torch.float16, device="cuda")
    product(kernels, small_integers(130, 0), laid_out(small_integers(0, 136), layout), out=out)
    assert not out.any()


def test_offsets_past_32_bits(kernels, layout):
    rows = torch.empty(136, 2**25, dtype=torch.float16, device="cuda")
    a, b, out = rows[:, :136], rows[:, 136:272], rows[:, 272:408]
    rows[:, :408] = small_integers(136, 408)
    b = b.mT if layout == "column" else b
    assert torch.equal(product(kernels, a, b, out=out).cpu().float(), a.cpu().float() @ b.cpu().float())
