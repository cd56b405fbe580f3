"""Builds with the real compiler. Each variant takes a second or so, so there are few."""

import json
import shutil
import sys
from importlib import metadata

import pytest
from elftools.elf.elffile import ELFFile

import cubinet
from cubinet.format import toml
from cubinet.format.schema import sha256
from cubinet_aot.build import pool
from cubinet_aot.build.cubin import inspect_cubin
from cubinet_aot.families import FAMILIES, kinds
from cubinet_aot.families.kinds import ARCHS
from tests.support import DATA, Project, command, entry, files_of, gemm_entry, variants_of, write


def worker_with(change):
    """The real worker, after a change to its compiler module."""
    lines = "import sys", "sys.modules['torch'] = None", "from cubinet_aot.build import compiler, worker", change
    return [sys.executable, "-P", "-c", "\n".join([*lines, "worker.main()"])]


@pytest.fixture
def artifacts(compiled):
    return {each.name.partition("/")[0]: each for each in cubinet.load(compiled.bundle).find()}


def test_the_second_build_is_cached(compiled):
    assert [(report["compiled"], report["cached"]) for report in (compiled.first_report, compiled.build())] == [
        (3, 0),
        (0, 3),
    ]


def test_metadata_describes_the_artifact(compiled, artifacts):
    hopper = artifacts["hopper"]
    assert (hopper.op, hopper.family, hopper.arch, hopper.accumulator) == ("gemm", "hopper", "sm_90a", "float32")
    assert {name: (each.dtype, each.layout, each.alignment) for name, each in hopper.operands.items()} == {
        "a": ("bfloat16", "row", 16),
        "b": ("bfloat16", "column", 16),
        "out": ("bfloat16", "row", 16),
    }
    (m, n, k), resources = hopper.design.tile, hopper.resources
    assert (m, n) == (128, 64) and 16 < resources.registers <= 255 and resources.spilled == 0
    assert hopper.design.stages * (m + n) * k * 2 <= resources.shared_memory <= 227 * 1024
    assert hopper.toolchain.dsl == metadata.version("nvidia-cutlass-dsl")
    files = files_of(compiled.bundle / hopper.id)
    assert files.keys() == {"kernel.so", "kernel.cubin", "meta.json"}
    assert hopper.digests == {name: sha256(data) for name, data in files.items()}


def test_metadata_holds_the_epilogues_graph(compiled, artifacts):
    stored = json.loads((compiled.bundle / artifacts["fused"].id / "meta.json").read_bytes())["epilogue"]
    assert stored["name"] == artifacts["fused"].epilogue.name == "scaled_relu"
    assert {port["name"]: port["kind"] for port in stored["ports"]} == {"C": "full", "bias": "row", "alpha": "scalar"}


def test_a_library_needs_neither_python_nor_the_dsl(compiled, artifacts):
    with (compiled.bundle / artifacts["hopper"].id / "kernel.so").open("rb") as file:
        tags = list(ELFFile(file).get_section_by_name(".dynamic").iter_tags())
    needed = {tag.needed.partition(".so")[0] for tag in tags if tag.entry.d_tag == "DT_NEEDED"}
    assert {name for name in needed if not name.startswith("ld-linux")} == {"libc", "libcudart", "libtvm_ffi"}
    assert not {tag.entry.d_tag for tag in tags} & {"DT_RPATH", "DT_RUNPATH"}


def test_bytes_depend_on_neither_directory_nor_order_nor_workers(compiled, tmp_path, monkeypatch):
    other = Project(tmp_path / "mes modèles")
    write(other.folder / "d'été/é p.py", (DATA / "mine.py").read_text())
    entries = compiled.manifest.read_text().replace("mine.py", "d'été/é p.py").split("\n\n")
    monkeypatch.setenv("TMPDIR", str(other.folder))
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    monkeypatch.chdir(other.folder)
    assert other.write(*entries[::-1]).build("-j", 2)["compiled"] == 3
    assert files_of(other.bundle) == files_of(compiled.bundle)


def test_each_cubin_is_for_its_architecture(tmp_path):
    project = Project(tmp_path).write(gemm_entry(arch=list(ARCHS), tile=[16, 64]))
    project.build("-j", 1)
    found = {
        each.arch: inspect_cubin((project.bundle / each.id / "kernel.cubin").read_bytes()).capability
        for each in cubinet.load(project.bundle).find()
    }
    assert found == {"sm_80": 80, "sm_86": 86, "sm_89": 89, "sm_90a": 90, "sm_100f": 100, "sm_120f": 120}
    assert command("verify", project.bundle).status == 0


def test_every_family_of_copy_compiles(tmp_path):
    project = Project(tmp_path).write(entry("copy", arch="sm_80", dtype="float32", tile=[32, 32]))
    one_of_each = {variant.family: kinds.label(variant) for variant in variants_of(project.manifest)}
    project.build(*(f"--only={label}" for label in one_of_each.values()))
    expected = sorted(name for name, family in FAMILIES.items() if family.op == "copy")
    assert sorted(each.family for each in cubinet.load(project.bundle).find()) == expected


def test_a_spill_fails_a_built_in_but_not_a_users_epilogue(tmp_path, monkeypatch):
    option = " --ptxas-options='--maxrregcount=32 --override-directive-values'"
    monkeypatch.setattr(pool, "WORKER", worker_with(f"compiler._OPTIONS += {option!r}"))
    shutil.copy(DATA / "mine.py", tmp_path)
    project = Project(tmp_path).write(
        gemm_entry(name="ours"), gemm_entry(name="theirs", epilogue="mine.py:scaled_relu")
    )
    result = project.attempt("-j", 1)
    assert result.status == 1 and "1 of 2 variants failed" in result.err
    assert "\nours/" in result.err and "it spills registers" in result.err
    assert project.build("--only", "theirs")["cached"] == 1
    assert cubinet.load(project.bundle).find()[0].resources.spilled > 0


def test_a_compilers_error_comes_back_with_its_variant(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "WORKER", worker_with("compiler.cute.compile = lambda *_, **__: print('noise') or 1 / 0"))
    result = Project(tmp_path).write(gemm_entry(name="ours")).attempt()
    assert result.status == 1 and "\nours/" in result.err and "ZeroDivisionError" in result.err


def test_packed_weights_compile_for_other_chips(tmp_path):
    formats = {"sm_80": "float8_e4m3fn", "sm_89": "float12", "sm_100f": "int8", "sm_120f": "mxfp4", "sm_86": "int4"}
    project, entries = Project(tmp_path), []
    for arch, name in formats.items():
        keys = {"arch": arch, "weights": name, "group_size": 32 if name == "mxfp4" else "row", "tile": [16, 64]}
        entries.append(toml.table("gemm", {"name": arch, "dtype": "bfloat16", **keys}) + "\n")
    project.write(*entries)
    project.build()
    assert {each.arch: each.weights.format for each in cubinet.load(project.bundle).find()} == formats
