"""Planning, caching and publishing a build. The worker is a fake, so nothing is compiled."""

import shutil

import pytest

import cubinet
from tests.support import Project, entry, files_of, gemm_entry, run_python, write

HALVES = ["bfloat16", "float16"]
EPILOGUES = """\
from cubinet.epilogue import epilogue, relu

def helper(x):
    return x * 2

@epilogue()
def first(accum):
    return helper(accum)

@epilogue()
def second(accum):
    return relu(accum)
"""


def counts(report):
    return report["variants"], report["compiled"], report["cached"]


def ids(project):
    return {artifact.name: artifact.id for artifact in cubinet.load(project.bundle).find()}


def test_only_what_the_cache_lacks_is_compiled(project):
    assert counts(project.write(gemm_entry()).build()) == (1, 1, 0)
    assert counts(project.write(gemm_entry(dtype=HALVES)).build()) == (2, 1, 1)
    assert counts(project.build()) == (2, 0, 2)


def test_the_summary_counts_dropped_combinations(project):
    result = project.write(gemm_entry(dtype=HALVES, accumulator="float16")).attempt()
    assert result.out == f"{project.bundle}: 1 variants, 1 compiled, 0 cached, 1 unsupported combinations dropped\n"
    assert project.build()["dropped"] == 1


def test_an_unchanged_rebuild_writes_nothing(project):
    def stamps():
        return {name: (project.folder / name).stat().st_ino for name in files_of(project.folder)}

    project.write(gemm_entry()).build()
    before = stamps()
    project.build()
    assert stamps() == before


def test_renaming_an_entry_compiles_nothing(project):
    project.write(gemm_entry(name="old")).build()
    assert counts(project.write("# a comment", gemm_entry(name="new")).build()) == (1, 0, 1)
    assert [name.partition("/")[0] for name in ids(project)] == ["new"]


def test_the_index_depends_on_neither_order_nor_workers(project):
    entries = [gemm_entry(name="b", dtype=HALVES), gemm_entry(name="a"), entry("copy", arch="sm_80", dtype="uint8")]
    project.write(*entries).build("-j", 1)
    other = Project(project.folder / "other").write(*entries[::-1])
    other.build("-j", 3)
    assert files_of(other.bundle) == files_of(project.bundle)


@pytest.mark.parametrize(
    ("old", "new", "rebuilt"),
    [
        ("x * 2", "x * 3", {"first"}),
        ("relu(accum)", "relu(-accum)", {"second"}),
        ("return relu(accum)", "unused = accum + 1\n    y = relu(accum)  # the same graph\n    return y", set()),
    ],
)
def test_editing_an_epilogue_rebuilds_only_changed_graphs(project, old, new, rebuilt):
    write(project.folder / "e.py", EPILOGUES)
    entries = [gemm_entry(name=name, dtype=HALVES, epilogue=f"e.py:{name}") for name in ("first", "second")]
    project.write(gemm_entry(), *entries).build()
    before = ids(project)
    write(project.folder / "e.py", EPILOGUES.replace(old, new))
    assert project.build()["compiled"] == 2 * len(rebuilt)
    assert {name.partition("/")[0] for name, id in ids(project).items() if id != before[name]} == rebuilt


@pytest.mark.parametrize(
    ("globs", "expected"), [(["one"], 2), (["t*"], 1), (["*_f16_*"], 1), (["one/*_bf16_*", "two"], 2)]
)
def test_only_takes_entries_or_variants(project, globs, expected):
    project.write(gemm_entry(name="one", dtype=HALVES), gemm_entry(name="two", dtype="int8"))
    assert project.build(*(f"--only={glob}" for glob in globs))["variants"] == len(ids(project)) == expected


def test_only_must_match(project):
    result = project.write(gemm_entry(name="one"), gemm_entry(name="two")).attempt("--only", "three")
    assert result.status == 2 and "the entries are one, two" in result.err


@pytest.mark.parametrize(("total", "shares"), [(1, [4]), (3, [2, 1, 1]), (5, [1, 1, 1, 1, 0])])
def test_shards_fill_caches_that_merge_by_copying(project, total, shares):
    entries = [gemm_entry(name="b", dtype=HALVES), gemm_entry(name="a", dtype=["int8", "uint8"])]
    for number, share in enumerate(shares, 1):
        shard = Project(project.folder / f"shard {number}").write(*entries[:: (-1) ** number])
        assert counts(shard.build("--shard", f"{number}/{total}", "-j", 1)) == (share, share, 0)
        assert not shard.bundle.exists()
        shutil.copytree(shard.cache, project.cache, dirs_exist_ok=True)
    assert counts(project.write(*entries).build()) == (4, 0, 4)
    whole = Project(project.folder / "whole").write(*entries)
    whole.build()
    assert files_of(project.bundle) == files_of(whole.bundle)


def test_a_shard_leaves_the_bundle_alone(project):
    project.write(gemm_entry()).build()
    before = files_of(project.bundle)
    result = project.write(gemm_entry(dtype=HALVES)).attempt("--shard", "2/2")
    assert result.out == f"{project.cache}, shard 2/2: 1 variants, 1 compiled, 0 cached\n"
    assert files_of(project.bundle) == before


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1/0", "1", "-1/4", "a/b", ""])
def test_a_shard_counts_from_one(project, shard):
    result = project.write(gemm_entry()).attempt(f"--shard={shard}")
    assert result.status == 2 and "is not I/N with I from 1 to N" in result.err


def test_a_build_never_deletes(project):
    project.write(gemm_entry()).build()
    server, before = cubinet.load(project.bundle), files_of(project.bundle)
    project.write(gemm_entry(dtype="float16")).build()
    del before["index.json"]
    assert before.items() <= files_of(project.bundle).items()
    assert [each.operands["a"].dtype for each in server.find()] == ["bfloat16"]
    assert [each.operands["a"].dtype for each in cubinet.load(project.bundle).find()] == ["float16"]


def test_planning_imports_neither_torch_nor_the_compiler(project):
    write(project.folder / "e.py", EPILOGUES)
    project.write(gemm_entry(epilogue="e.py:first"), entry("workload", shape=[64, 64], m=8)).build()
    code = """
import sys
from cubinet_aot.cli.commands import app
app(sys.argv[1:], standalone_mode=False)
print([name for name in ("torch", "cutlass", "tvm_ffi", "cubinet_aot.kernels") if name in sys.modules])
"""
    assert run_python(code, *project.arguments()).endswith("0 compiled, 1 cached\n[]\n")
