"""Calls trace into Cubinet's operators. With no GPU here, the launches behind those are done by torch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import cubinet
import cubinet.torch.operators
from cubinet.ops.methods import Call
from cubinet.runtime.launcher import LAUNCHERS, Launcher
from cubinet.torch.reference import compute
from tests.calls import CALLS
from tests.support import ROOT, gemm_entry, synthetic_bundle, write


class OnTheCpu(Launcher):
    def launch(self, op, tensors, options, scalars=()):
        problem = self._describe(Call(op, tensors, options))
        if op == "run":
            return torch.add(*tensors[:2], out=tensors[2])
        shape, _, dtype, _ = problem.views[0]
        out = torch.empty(shape, dtype=getattr(torch, dtype)) if tensors[0] is None else tensors[0]
        compute(op, problem, [out, *tensors[1:]], scalars)
        return out


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    synthetic_bundle(folder, ROOT / "tests/gpu/coverage.toml", ROOT / "examples/add.toml")
    return cubinet.load(folder)


@pytest.fixture
def eager(kernels, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setitem(LAUNCHERS, kernels.handle, stand_in := OnTheCpu(kernels._selector))
    return stand_in


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_any_m(kernels, eager, name):
    (make, call), backend = CALLS[name], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *args: call(kernels, *args), fullgraph=True, dynamic=True, backend=backend)
    for m in (5, 37):
        args = make(m, "cpu")
        torch.testing.assert_close(compiled(*args), call(eager, *args), rtol=0, atol=0)
    assert backend.frame_count == 1


def test_what_autograd_would_record_is_refused_while_tracing(kernels, eager):
    x = torch.ones(4, 8, requires_grad=True)
    with pytest.raises(Exception, match="requires grad"):
        torch.compile(lambda: kernels.linear(x, x), fullgraph=True, backend="eager")()


def test_an_operand_may_share_a_name_with_the_gemms_own_tensors(tmp_path):
    source = """
from cubinet.epilogue import *

@epilogue(a=Scalar(), b=Row(), x=Full())
def mine(accum, a, b, x):
    return a * accum + b - x
"""
    write(tmp_path / "e.py", source)
    bundle = synthetic_bundle(tmp_path, write(tmp_path / "m.toml", gemm_entry(epilogue="e.py:mine")))
    (left, right, x), b = torch.randn(3, 8, 8), torch.randn(8)
    found = OnTheCpu(cubinet.load(bundle)._selector).gemm(
        left, right, epilogue="mine", operands={"a": 2, "b": b, "x": x}
    )
    torch.testing.assert_close(found, 2 * (left @ right) + b - x)
