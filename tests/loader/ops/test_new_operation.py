"""A spec and a method are all that an operation on existing kernels needs. CONTRIBUTING.md points here."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cubinet
from cubinet.format.bundle import Bundle, Catalog
from cubinet.format.view import View
from cubinet.ops.gemm.problem import GemmProblem, Matrices
from cubinet.ops.gemm.shapes import as_matrices
from cubinet.ops.gemm.traits import Mode, linear_epilogues
from cubinet.ops.methods import SPECS, Operations
from cubinet.ops.spec import OUT, Example, Operand, Result, Spec
from cubinet.ops.workload import Workload
from cubinet_aot.families.values import word
from cubinet_aot.manifest import workload
from cubinet_aot.verify import coverage
from tests.support import gemm_entry, synthetic_bundle, write


class Gram(Spec[None]):
    """`x.T @ x`."""

    name = "gram"
    kind = "gemm"
    operands = (OUT, Operand("x"))
    keyed_by = (1, 1)

    def options(self, given, definitions):
        """It has none."""

    def result(self, views, options):
        x = views["x"]
        return Result((x.shape[1], x.shape[1]), x.dtype)

    def problem(self, views, options):
        views = self.with_out(views, options)
        matrices = Matrices(*map(as_matrices, (views["x"].transposed(), views["x"], views["out"])))
        return GemmProblem(views, matrices, Mode(linear_epilogues()), inputs=("x", "x"))

    def reference(self, call, arithmetic):
        return {"out": arithmetic.product(call.tensors["x"].T, call.tensors["x"])}

    def example(self, workload, m, definitions):
        return Example({"x": View.dense((*workload.shape, m), workload.dtype)})

    def workload(self, views, options):
        rows, m = views["x"].shape
        return Workload(self.name, views["x"].dtype, (rows,)), m


GRAM = Gram()


def gram(self, x, *, out=None):
    return self._launch(GRAM, (out, x), ())


@pytest.fixture(autouse=True)
def added(monkeypatch):
    monkeypatch.setitem(SPECS, GRAM.name, GRAM)
    monkeypatch.setattr(Operations, GRAM.name, gram, raising=False)
    monkeypatch.setitem(workload.KEYS, "op", word(*SPECS))  # made from SPECS on import


def test_it_runs_eagerly_planned_and_traced(k, whole):
    x, other = whole(16, 24), whole(16, 24)
    for function in (k.gram, k.plan("gram", x), make_fx(lambda x: k.gram(x))(x)):
        assert torch.equal(function(other), other.T @ other)
    with pytest.raises(cubinet.ArgumentError, match="out overlaps x"):
        k.gram(x[:, :16], out=x[:, :16])


def test_a_miss_runs_in_torch_and_its_recording_serves_it(device, whole, tmp_path):
    useless = synthetic_bundle(tmp_path / "useless", write(tmp_path / "m.toml", gemm_entry(dtype="int8")))
    kernels, x, recorded = cubinet.load(useless, on_miss="torch"), whole(16, 24), tmp_path / "recorded.toml"
    with kernels.record() as log:
        assert torch.equal(kernels.gram(x), x.T @ x)
    assert len(kernels.stats().misses) == 1
    log.write(recorded)
    (layer,) = workload.layers([recorded])
    assert (layer.case.workload, layer.case.m) == (Workload("gram", "bfloat16", (16,)), 24)
    built = synthetic_bundle(tmp_path / "built", recorded)
    gaps = [coverage.gaps(Catalog([Bundle(each)]), [layer], [kernels.device()]) for each in (useless, built)]
    assert [len(each) for each in gaps] == [1, 0]
