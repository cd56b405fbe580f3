"""One set of bundles on every kind of host."""

import pytest
import torch
from msgspec.structs import replace

import cubinet
from cubinet import NoKernelError
from cubinet.selection.device import Device
from tests.support import TOOLCHAIN, gemm_entry, meta, synthetic_bundle, write

X = meta(256, 256)
HOPPER = Device.typical("sm_90")
CALLS = [
    ("linear", X, X, X[0]),
    ("gated_linear", X, X),
    ("gemm", X[:, 1:], X[1:]),
    ("gemm", X.float(), X.float()),
    ("gemm", X.to(torch.int8), X.to(torch.int8).T),
    ("copy", X.T),
]


@pytest.fixture(scope="module")
def fleet(shipped):
    return shipped("default", "fleet")


@pytest.fixture
def built_with(tmp_path):
    path = write(tmp_path / "m.toml", gemm_entry())
    return lambda **tools: synthetic_bundle(tmp_path / str(tools), path, toolchain=replace(TOOLCHAIN, **tools))


@pytest.mark.parametrize(
    ("arch", "usable"),
    [
        ("sm_70", []),
        ("sm_75", []),
        ("sm_80", ["sm_80"]),
        ("sm_86", ["sm_80", "sm_86"]),
        ("sm_87", ["sm_80", "sm_86"]),
        ("sm_89", ["sm_80", "sm_86", "sm_89"]),
        ("sm_90", ["sm_90a"]),
        ("sm_100", ["sm_100f"]),
        ("sm_103", ["sm_100f"]),
        ("sm_110", []),
        ("sm_120", ["sm_120f"]),
        ("sm_121", ["sm_120f"]),
    ],
)
def test_a_device_is_offered_only_code_that_it_runs(fleet, arch, usable):
    for call in [(), *CALLS]:
        assert sorted({each.arch for each in fleet.find(*call, arch=arch)}) == usable


@pytest.mark.parametrize(("arch", "most"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99), ("sm_120", 99)])
def test_what_is_offered_fits_the_devices_shared_memory(fleet, arch, most):
    def kibibytes(artifact):
        (m, n, k), size = artifact.design.tile, getattr(torch, artifact.operands["a"].dtype).itemsize
        return artifact.design.stages * (m + n) * k * size / 1024

    assert max(map(kibibytes, fleet.find("gemm", arch=arch))) <= most


def test_hopper_gets_its_own_family_for_a_large_product(fleet):
    assert fleet.plan("linear", meta(8192, 8192), meta(8192, 8192), arch="sm_90").artifact.family == "hopper"


def test_code_for_one_chip_does_not_run_on_its_successor(built_with):
    assert cubinet.load(built_with()).find(arch="sm_91") == []


@pytest.mark.parametrize(
    ("tools", "device", "both_sides"),
    [
        ({}, Device.typical("sm_100"), "built for sm_90a, and the device is sm_100"),
        ({}, HOPPER._replace(driver=12080), "driver for CUDA 13.0, and this one supports 12.8"),
        ({"cuda": 12}, HOPPER._replace(driver=12040), "driver for CUDA 12.8, and this one supports 12.4"),
        ({}, HOPPER._replace(runtimes=(12,)), "the CUDA 13 runtime, and this process has CUDA 12"),
        ({"cpu": "aarch64"}, HOPPER._replace(cpu="x86_64"), "an aarch64 host, and this one is x86_64"),
    ],
)
def test_a_refusal_names_both_sides(built_with, tools, device, both_sides):
    with pytest.raises(NoKernelError, match=both_sides):
        cubinet.load(built_with(**tools)).plan("linear", X, X, arch=device)


@pytest.mark.parametrize(
    ("host", "cuda"),
    [({"driver": 12080}, 12), ({"runtimes": (13,)}, 13), ({"runtimes": (12, 13)}, 12), ({"runtimes": (13, 12)}, 13)],
)
def test_of_two_cuda_versions_the_one_that_suits_is_chosen(built_with, host, cuda):
    bundles = built_with(cuda=12), built_with(cuda=13)
    for order in (bundles, bundles[::-1]):
        assert cubinet.load(*order).plan("linear", X, X, arch=HOPPER._replace(**host)).artifact.toolchain.cuda == cuda


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6, 7])
def test_a_small_partition_gets_no_larger_cluster(shipped, count):
    kernels, offsets = shipped("default", "moe"), meta(4, dtype=torch.int32)
    calls = [("linear", meta(m, 16384), meta(n, 16384)) for m, n in [(1, 64), (16, 4096), (4096, 4096)]]
    calls.append(("grouped_gemm", meta(512, 4096), meta(4, 512, 4096).mT, offsets))

    def most_blocks(device):
        schedules = [plan.schedule for call in calls for plan in kernels.plans(*call, arch=device)]
        assert all(schedule.clusters >= 1 for schedule in schedules)
        return max(each.cluster_m * each.cluster_n * each.split for each in schedules)

    assert most_blocks(HOPPER) == 8
    assert most_blocks(HOPPER._replace(multiprocessors=count, largest_cluster=count)) <= count


def test_a_plan_for_a_whole_gpu_is_refused_on_a_small_partition(shipped, emulator):
    x = torch.ones(64, 16384, dtype=torch.bfloat16)
    plan = next(each for each in shipped("default").plans("linear", x[:1], x) if each.schedule.split == 8)
    emulator.device = HOPPER._replace(multiprocessors=4, largest_cluster=4)
    with pytest.raises(NoKernelError, match="clusters of 8 blocks, and the device holds at most 4"):
        plan(x[:1], x)
