"""Seeded properties of selection. The constraints are restated here from the schema, apart from the loader's code."""

import random

import pytest
import torch

from cubinet.format.dtypes import ITEMSIZE
from tests.support import meta, random_view

EXTENTS = [1, 2, 7, 8, 16, 24, 64, 100, 128, 257, 1024, 4096]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(scope="module")
def default(shipped):
    return shipped("default")


def accepts(operand, tensor):
    unit = {"row": tensor.dim() - 1, "column": tensor.dim() - 2}.get(operand.layout)
    steps = {axis: stride for axis, stride in enumerate(tensor.stride()) if tensor.shape[axis] > 1}
    return (
        str(tensor.dtype) == f"torch.{operand.dtype}"
        and steps.pop(unit, 1) == 1
        and all(each * tensor.itemsize % operand.alignment == 0 for each in (tensor.storage_offset(), *steps.values()))
        and all(extent % step == 0 for extent, step in zip(tensor.shape[-2:], operand.multiple, strict=True))
    )


def random_gemm(generator):
    (m, n, k), dtype = generator.choices(EXTENTS, k=3), generator.choice(FLOATS)
    batch = generator.choice([(), (), (3,)])
    a, b = random_view(generator, (*batch, m, k), dtype), random_view(generator, (*batch, k, n), dtype)
    return a, b, random_view(generator, (*batch, m, n), generator.choice([dtype, torch.float32]))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_offered_satisfies_every_constraint(default, seed):
    generator, families = random.Random(seed), set()
    for _ in range(150):
        a, b, out = random_gemm(generator)
        plans = default.plans("gemm", a, b, out=out, arch="sm_90")
        assert plans, default.explain("gemm", a, b, out=out, arch="sm_90")
        for plan in plans:
            artifact, operands = plan.artifact, plan.artifact.operands
            assert accepts(operands["out"], out)
            assert plan.repacks or (accepts(operands["a"], a) and accepts(operands["b"], b))
            assert (artifact.accumulator, artifact.precision) == ("float32", "full")
            assert not artifact.epilogue or all(port.optional or port.options for port in artifact.epilogue.ports)
            assert all(1 <= used <= most for used, most in zip(plan.schedule, artifact.design.cluster, strict=False))
            families.add(artifact.family)
    assert families == {"hopper", "warp"}


@pytest.mark.parametrize("seed", range(2))
def test_the_choice_is_the_cheapest_whatever_was_asked_before(shipped, default, seed):
    generator, other = random.Random(seed), shipped("default")
    calls = [random_gemm(generator) for _ in range(100)]
    chosen = [default.plan("gemm", a, b, out=out, arch="sm_90") for a, b, out in calls]
    for (a, b, out), plan in zip(calls[::-1], chosen[::-1], strict=True):
        cheapest = min(each.estimate for each in other.plans("gemm", a, b, out=out, arch="sm_90"))
        assert plan.estimate == pytest.approx(cheapest)


@pytest.mark.parametrize("seed", range(4))
def test_the_default_manifest_serves_every_layer(default, seed):
    generator = random.Random(seed)
    for _ in range(100):
        (n, k), dtype = generator.choices([0, *EXTENTS], k=2), generator.choice(FLOATS)
        rows = generator.choices([1, 2, 5, 64], k=generator.randint(0, 3))
        x, weight = random_view(generator, (*rows, k), dtype), random_view(generator, (2 * n, k), dtype)
        bias, residual = random_view(generator, (2 * n,), dtype), random_view(generator, (*rows, 2 * n), dtype)
        fused = default.plan("linear", x, weight, bias, activation="gelu", residual=residual, arch="sm_90")
        gated = default.plan("gated_linear", x, weight, arch="sm_90")
        assert n == 0 or (fused.artifact.epilogue.name, gated.artifact.epilogue.name) == ("linear", "gated")


@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_the_default_manifest_serves_every_copy(default, dtype):
    generator, dtype = random.Random(dtype), getattr(torch, dtype)
    for _ in range(40):
        rank = generator.randint(0, 8)
        shape = generator.choices([1, 2, 3, 8] if rank > 3 else [1, 3, 16, 64, 225], k=rank)
        larger = [extent + generator.choice([0, 0, 0, 1]) for extent in shape]
        source = random_view(generator, shape, dtype) if generator.random() < 0.9 else meta(dtype=dtype).expand(shape)
        assert default.find("copy", source, out=random_view(generator, larger, dtype), pad=1, arch="sm_90")
