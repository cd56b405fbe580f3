"""Files of format 1, as users have them. Never regenerate these: a change that breaks them needs a new format."""

import torch

import cubinet
from cubinet.format.bundle import Bundle, Catalog
from cubinet.selection.device import Device
from cubinet_aot.manifest import tuning_files, workload
from tests.support import DATA, meta, variants_of

STORED = DATA / "format-1"


def test_an_index():
    kernels, x = cubinet.load(STORED), meta(256, 256, dtype=torch.float16)
    hopper = Device.typical("sm_90")._replace(cpu="x86_64")
    operands = {"C": x, "bias": x[0].float(), "alpha": 2.0}
    found = [
        kernels.find("linear", x, x, arch=hopper),
        kernels.find("gemm", x, x.T, epilogue="scaled_relu", operands=operands, arch=hopper),
        kernels.find("copy", x, arch=hopper),
    ]
    assert [{each.name.partition("/")[0] for each in group} for group in found] == [{"linear"}, {"fused"}, {"moves"}]
    (rows,) = Catalog([Bundle(STORED)]).tuning("NVIDIA H200").values()
    assert rows == [(16, found[0][0].id, (1, 1, 1))]


def test_a_manifest():
    found = {(each.family, each.epilogue and each.epilogue.name) for each in variants_of(STORED / "kernels.toml")}
    assert found == {("hopper", "bias"), ("warp", "scaled_relu"), ("rows", None)}


def test_a_tuning_file_still_matches_its_workload():
    (table,), (case,) = tuning_files.beside([STORED / "kernels.toml"]), workload.cases([STORED / "kernels.toml"])
    (row,) = table.problems[case.problem().tuning_key]
    assert (table.gpu, row.m, row.cluster, row.microseconds) == ("NVIDIA H200", 16, (1, 1, 1), 4.2)
