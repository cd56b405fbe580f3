"""`[[workload]]` entries."""

import pytest

from cubinet_aot.errors import ManifestError
from cubinet_aot.manifest import workload
from tests.support import command, gemm_entry, write


@pytest.fixture
def cases(tmp_path):
    return lambda *lines: workload.cases([write(tmp_path / "m.toml", "[[workload]]", 'name = "w"', *lines)])


def test_cases_are_the_product_of_the_lists(cases):
    found = cases("shape = [[64, 32], [128, 32]]", "m = [8, 1, 8]", "bias = true")
    assert [(case.workload.shape, case.m) for case in found] == [
        ((64, 32), 1),
        ((64, 32), 8),
        ((128, 32), 1),
        ((128, 32), 8),
    ]
    assert {(case.name, case.workload.op, case.workload.dtype, case.workload.bias) for case in found} == {
        ("w", "linear", "bfloat16", True)
    }


@pytest.mark.parametrize(
    ("m", "expected"),
    [
        ("7", [7]),
        ("{ from = 1, to = 100 }", [8, 16, 32, 64, 96, 100]),
        ("{ from = 128, to = 512 }", [128, 192, 256, 384, 512]),
        ("{ from = 5, to = 5 }", [5]),
        ("[3, { from = 16, to = 32 }, 32]", [3, 16, 32]),
    ],
)
def test_a_range_is_sampled_up_to_its_end(cases, m, expected):
    assert [case.m for case in cases("shape = [64, 32]", f"m = {m}")] == expected


@pytest.mark.parametrize(
    "lines",
    [[], ['op = "gated_linear"'], ['op = "scaled_gemm"', 'dtype = "e4m3"', 'scaling = ["row", "block"]']],
)
def test_a_shape_is_n_then_k_and_m_is_not_in_the_key(cases, lines):
    problems = [case.problem() for case in cases("shape = [512, 256]", "m = [16, 300]", *lines)]
    assert {(each.m, each.n, each.k) for each in problems} == {(16, 512, 256), (300, 512, 256)}
    assert len({each.tuning_key for each in problems}) == len(problems) // 2


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["m = 1"], "the key shape is missing"),
        (["shape = [8, 8]"], "the key m is missing"),
        (["shape = [8, 8, 8]", "m = 1"], "shape: .* for N and K"),
        (["shape = [8, 8]", "m = 0"], "m: 0 is not a whole number from 1"),
        (["shape = [8, 8]", 'm = "1-512"'], "m: .* from = 1, to = 512"),
        (["shape = [8, 8]", "m = { from = 9, to = 1 }"], "m: .* smallest first"),
        (["shape = [8, 8]", "m = { to = 9 }"], "m: a range is written"),
        (["shape = [8, 8]", "m = 1", "n = 1"], "the key 'n' is not one of"),
        (["shape = [8, 8]", "m = 1", 'op = "scaled_gemm"'], "a is bfloat16"),
        (["m = 1", 'op = "run"'], "the key kernel is missing"),
        (["shape = [8]", "m = 1", 'op = "copy"', "permute = [0, 2]"], "permute: .* is not an order of the axes"),
        (["shape = [9, 8]", "m = 1", 'op = "gated_linear"'], "a gate half and an up half"),
    ],
)
def test_errors_name_the_entry(cases, lines, cause):
    with pytest.raises(ManifestError, match=rf"m\.toml: \[\[workload\]\] 'w': .*{cause}"):
        cases(*lines)


def test_an_epilogue_may_be_spelled_as_in_the_entry_that_builds_it(cases):
    (case,) = cases('op = "gemm"', "shape = [8, 8]", "m = 1", 'epilogue = ["mine.py:scaled_relu", "scaled_relu"]')
    assert case.workload.epilogue == "scaled_relu"


def test_too_many_cases_are_refused_before_any_is_made(cases, monkeypatch):
    monkeypatch.setattr(workload, "Case", lambda *_, **__: pytest.fail("expanded"))
    with pytest.raises(ManifestError, match="past the limit"):
        cases(f"shape = {[[n, 8] for n in range(1, 400)]}", f"m = {list(range(1, 400))}")


def test_a_bad_workload_stops_the_build(project):
    result = project.write(gemm_entry(), "[[workload]]", "m = 1").attempt()
    assert result.status == 2 and "shape is missing" in result.err and not project.bundle.exists()


def test_tuning_needs_a_workload(project):
    result = command("tune", project.bundle, project.write(gemm_entry()).manifest)
    assert result.status == 2 and "has no [[workload]] entry" in result.err


def test_b_layout_says_how_the_weights_are_stored(cases):
    column, row = (case.problem() for case in cases("shape = [64, 32]", "m = 8", 'b_layout = ["column", "row"]'))
    assert (column.b.strides[1:], row.b.strides[1:]) == ((1, 32), (64, 1)) and column.tuning_key != row.tuning_key
