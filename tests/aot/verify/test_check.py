"""`cubinet check`: every M of a workload is served, or the gaps are named."""

import operator

import pytest

import cubinet
from cubinet_aot.manifest.workload import Case
from cubinet_aot.verify import coverage
from tests.support import Project, command, entry, gemm_entry, meta, synthetic_bundle, write


def workload(m="{ from = 1, to = 8192 }", **keys):
    return entry("workload", **{"name": "w", "shape": [512, 256]} | keys) + f"m = {m}\n"


@pytest.fixture
def check(project):
    def run(built, wanted, *options):
        synthetic_bundle(project.bundle, project.write(built).manifest)
        return command("check", project.bundle, write(project.folder / "wanted.toml", wanted), *options)

    return run


@pytest.mark.parametrize("span", [range(1, 200), range(1, 2), range(2, 5), range(31, 130)])
@pytest.mark.parametrize("shape", [(512, 256), (50, 33), (2, 1)])
@pytest.mark.parametrize(
    "keys",
    [
        {"b_layout": "row", "bias": True},
        {"op": "gated_linear"},
        {"op": "scaled_gemm", "dtype": "int8"},
        {"op": "scaled_gemm", "dtype": "float8_e4m3fn", "scaling": "block"},
    ],
)
def test_one_m_stands_for_all_of_its_kind(span, shape, keys):
    kinds = coverage.alike(span)
    assert sorted(m for kind in kinds for m in kind) == list(span)
    for kind in kinds:
        hardest = Case.of(shape, coverage.hardest(kind), **keys).problem().traits
        for m in kind:
            traits = Case.of(shape, m, **keys).problem().traits
            assert traits[3:] == hardest[3:]
            for own, least in zip(traits[:3], hardest[:3], strict=True):
                assert own[:-1] == least[:-1] and all(map(operator.ge, own.multiple, least.multiple))


def test_a_served_workload_passes_however_long_its_range(check):
    result = check(gemm_entry(), workload("{ from = 1, to = 500_000_000 }"), "--json")
    assert (result.status, result.json) == (0, {"layers": 1, "gaps": []})


def test_a_gap_has_its_ranges_and_a_remedy_that_works(check):
    wanted = workload("[{ from = 1, to = 64 }, 65, { from = 60, to = 62 }, 100]", b_layout="row", bias=True)
    result = check(gemm_entry(), wanted)
    assert result.status == 1 and "w: linear [512, 256] in bfloat16 on sm_90 misses M = 1..65, 100\n" in result.out
    assert "it needs b column-major" in result.out
    assert check(result.out[result.out.index("[[gemm]]") :].partition("\n\n")[0], wanted).status == 0


def test_one_row_can_be_served_where_more_are_not(check):
    built = gemm_entry(a_layout="row", alignment=16, b_layout="row")
    (gap,) = check(built, workload(shape=[512, 255], b_layout="row"), "--json").json["gaps"]
    assert gap["m"] == [{"from": 2, "to": 8192}]


def test_each_device_is_checked(check):
    (gap,) = check(gemm_entry(), workload(), "--arch=sm_90", "--arch=sm_80", "--json").json["gaps"]
    assert gap["arch"] == "sm_80" and "built for sm_90a" in gap["reason"]


@pytest.mark.parametrize(
    ("wanted", "options", "cause"),
    [(gemm_entry(), [], "nothing to check"), (workload(), ["--arch=hopper"], "must name a device")],
)
def test_bad_usage(check, wanted, options, cause):
    result = check(gemm_entry(), wanted, *options)
    assert result.status == 2 and cause in result.err


def test_a_tile_that_a_device_has_no_room_for_is_a_gap(tmp_path):
    """Really compiled, since only the compiled record has the size."""
    project = Project(tmp_path).write(gemm_entry(arch="sm_80", tile=[128, 256]), workload())
    project.build()
    (gap,) = command("check", project.bundle, project.manifest, "--arch=sm_80", "--arch=sm_86", "--json").json["gaps"]
    assert gap["arch"] == "sm_86" and "needs 144 KiB of shared memory, and the device has 99" in gap["reason"]
    kernels, x = cubinet.load(project.bundle), meta(256, 256)
    assert [len(kernels.find("linear", x, x, arch=arch)) for arch in ("sm_80", "sm_86")] == [1, 0]
