"""The GEMM's cost model, on operands of different widths."""

import pytest
from msgspec.structs import replace

from cubinet.ops.gemm.cost import CONSTANTS, Profile
from cubinet.selection.device import Device
from tests.support import meta

DECODE, PREFILL, TALL = (16, 32768, 8192), (8192, 8192, 8192), (2**20, 64, 4096)


@pytest.fixture
def time_with_narrow(shipped):
    """The estimate with one operand in 8 bits, as a share of that with both in 16."""

    def ratio(name, size):
        m, n, k = size
        plan = shipped("default").plan("linear", meta(m, k), meta(n, k), arch="sm_90")
        operands = plan.artifact.operands
        narrow = replace(plan.artifact, operands=operands | {name: replace(operands[name], dtype="int8")})
        after, before = (
            Profile(each, Device.typical("sm_90"), CONSTANTS, k_major=(True, True)).cost(1, *size, (1, 1, 1))
            for each in (narrow, plan.artifact)
        )
        return after / before

    return ratio


@pytest.mark.parametrize(("size", "large", "small"), [(DECODE, "b", "a"), (TALL, "a", "b")])
def test_memory_bound_time_follows_the_width_of_the_large_operand(time_with_narrow, size, large, small):
    assert time_with_narrow(large, size) < 0.7
    assert 0.95 < time_with_narrow(small, size) < 1


@pytest.mark.parametrize("name", ["a", "b"])
def test_the_tensor_cores_run_at_the_rate_of_the_wider_operand(time_with_narrow, name):
    assert 0.9 < time_with_narrow(name, PREFILL) < 1
