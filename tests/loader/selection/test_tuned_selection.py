"""At run time: the table, then the cost model. With `batch_invariant`, nothing that reorders a sum."""

import random

import pytest
import torch

import cubinet
from cubinet.selection.device import Device
from cubinet_aot.manifest import tuning_files
from cubinet_aot.manifest.workload import Case
from tests.support import gemm_entry, meta, synthetic_bundle, write

GPU = Device.typical("sm_90")._replace(name="NVIDIA H200")
WEIGHT = meta(4096, 4096)


@pytest.fixture
def tuned(project):
    """A table that prefers, at M = 16, a wide tile with K split in two. The cost model does not."""
    project.write(gemm_entry(family="hopper", tile=[[16, 64], [64, 128]])).build()
    (wide,) = cubinet.load(project.bundle).find(where=lambda each: each.design.tile[0] == 64)
    rows = [tuning_files.Measured(16, wide.name.partition("/")[2], (1, 1, 2), 9.0, 10.0)]
    table = tuning_files.Table(1, GPU.name, {Case.of((4096, 4096), 16).problem().tuning_key: rows})
    (project.folder / "tuning").mkdir()
    tuning_files.write(tuning_files.path_for(GPU.name, project.folder / "tuning"), table)
    project.build()
    return project.bundle, wide


@pytest.mark.parametrize("m", [9, 16])
def test_the_table_decides_what_it_measured(tuned, m):
    kernels, call = cubinet.load(tuned[0]), ("linear", meta(m, 4096), WEIGHT)
    plan = kernels.plan(*call, arch=GPU)
    assert plan.artifact == tuned[1] == kernels.find(*call, arch=GPU)[0] and plan.schedule.split == 2
    assert "chosen by the tuning table for NVIDIA H200" in kernels.explain(*call, arch=GPU)


@pytest.mark.parametrize(
    ("m", "weight", "gpu"), [(17, WEIGHT, GPU), (16, WEIGHT[:2048], GPU), (16, WEIGHT, GPU._replace(name="Other"))]
)
def test_the_cost_model_decides_any_other_shape_or_gpu(tuned, m, weight, gpu):
    assert "chosen by the cost model" in cubinet.load(tuned[0]).explain("linear", meta(m, 4096), weight, arch=gpu)


def test_batch_invariance_overrules_the_table(tuned):
    assert (
        cubinet.load(tuned[0], batch_invariant=True).plan("linear", meta(16, 4096), WEIGHT, arch=GPU).schedule.split
        == 1
    )


def test_batch_invariance_keeps_one_family_and_never_splits_k(shipped):
    kernels = shipped("default", "fleet", batch_invariant=True)
    for n, k in [(768, 3072), (4096, 14336), (50257, 768), (1000, 1001)]:
        plans = [kernels.plan("linear", meta(m, k), meta(n, k), arch="sm_90") for m in (1, 7, 64, 300, 5000)]
        assert len({plan.artifact.family for plan in plans}) == 1 and {plan.schedule.split for plan in plans} == {1}


def test_batch_invariance_keeps_one_precision(shipped):
    kernels = shipped("default", "quantized", batch_invariant=True)
    a, b, one = meta(40, 512, dtype=torch.float32), meta(256, 512, dtype=torch.float32).T, meta(dtype=torch.float32)
    assert {plan.artifact.precision for plan in kernels.plans("gemm", a, b, tf32=True, arch="sm_90")} == {"tf32"}
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    plans = kernels.plans("scaled_gemm", a, b, one, one, fast_accumulate=True, arch="sm_90")
    assert {plan.artifact.precision for plan in plans} == {"fast"}


def test_the_short_search_finds_what_the_full_ranking_does(shipped):
    kernels, generator = shipped("default"), random.Random(0)
    for _ in range(60):
        m, n, k = (int(2 ** generator.uniform(0, 12)) * step for step in (1, 8, 8))
        call = "linear", meta(m, k), meta(n, k)
        assert kernels.plan(*call, arch="sm_90").estimate == pytest.approx(
            kernels.plans(*call, arch="sm_90")[0].estimate
        )


ROW_SUMS = """
from cubinet.epilogue import Column, Sum, epilogue

@epilogue(total=Sum(Column("float32")))
def row_sums(accum):
    return accum, {"total": accum}
"""


@pytest.mark.parametrize("k", [4096, 1001], ids=["aligned", "repacked or not"])
def test_batch_invariance_adds_a_rows_sum_in_one_order(tmp_path, k):
    """A warp first adds up its own fragment, so that fragment's width and orientation decide the rounding."""
    write(tmp_path / "sums.py", ROW_SUMS)
    entry = gemm_entry(family=None, tile=None, alignment=[2, 16], epilogue="sums.py:row_sums")
    bundle = synthetic_bundle(tmp_path, write(tmp_path / "m.toml", entry))

    def orders(**options):
        kernels, found = cubinet.load(bundle, **options), set()
        for m in (2, 8, 16, 17, 64, 65, 128, 300, 5000):
            fused = {"epilogue": "row_sums", "operands": {"total": meta(m, 1, dtype=torch.float32)}}
            plan = kernels.plan("gemm", meta(m, k), meta(4096, k).T, arch="sm_90", **fused)
            design = plan.artifact.design
            found.add((plan.artifact.family, design.swap, design.fragment[1], plan.schedule.split))
        return found

    assert len({order[:3] for order in orders()}) > 1
    assert len(orders(batch_invariant=True)) == 1
