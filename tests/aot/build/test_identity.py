"""An id covers all that shapes an artifact's bytes, and nothing else."""

import shutil

import pytest
from msgspec.structs import replace

from cubinet_aot.build import identity, toolchain
from tests.support import ROOT, TOOLCHAIN, entry, gemm_entry, variants_of, write

FAMILIES = {"hopper", "warp", "rows"}


@pytest.fixture
def variants(tmp_path):
    entries = gemm_entry(family=["hopper", "warp"]), entry("copy", arch="sm_90a", dtype="uint8", family="rows")
    return {variant.family: variant for variant in variants_of(write(tmp_path / "m.toml", *entries))}


@pytest.fixture
def changed_by(variants, tmp_path, monkeypatch):
    """The families whose ids change when the source moves elsewhere, and one file gains some text."""

    def ids():
        identity._parsed.cache_clear()
        identity.source_digests.cache_clear()
        return {family: identity.artifact_id(variant, TOOLCHAIN) for family, variant in variants.items()}

    def changed(file, text):
        before = ids()
        for folder in (ROOT / "loader/cubinet", ROOT / "aot/cubinet_aot"):
            shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
            monkeypatch.setitem(identity._ROOTS, folder.name, tmp_path / folder.name)
        write(tmp_path / file, (tmp_path / file).read_text(), text)
        return {family for family, id in ids().items() if id != before[family]}

    yield changed
    identity._parsed.cache_clear()
    identity.source_digests.cache_clear()


@pytest.mark.parametrize(
    ("file", "families"),
    [
        ("cubinet_aot/kernels/gemm/hopper.py", {"hopper"}),
        ("cubinet_aot/families/hopper_memory.py", {"hopper"}),
        ("cubinet_aot/kernels/gemm/warp.py", {"warp"}),
        ("cubinet_aot/kernels/copy/rows.py", {"rows"}),
        ("cubinet_aot/kernels/copy/transpose.py", set()),
        ("cubinet/epilogue/operations.py", {"hopper", "warp"}),
        ("cubinet_aot/kernels/ptx.py", FAMILIES),
        ("cubinet_aot/compiler.py", FAMILIES),
        ("cubinet_aot/cli.py", set()),
        ("cubinet/selection.py", set()),
        ("cubinet/bundle.py", set()),
    ],
)
def test_source_counts_for_the_families_built_from_it(changed_by, file, families):
    assert changed_by(file, "EDITED = True") == families


def test_comments_and_the_checkouts_path_do_not_count(changed_by):
    assert changed_by("cubinet_aot/compiler.py", "\n# a remark") == set()


def test_parameters_count(variants):
    warp = variants["warp"]
    others = [
        replace(warp, arch="sm_80"),
        replace(warp, accumulator="float16"),
        replace(warp, design=replace(warp.design, fragment=(16, 8))),
        replace(warp, operands=warp.operands | {"a": replace(warp.operands["a"], multiple=(1, 8))}),
    ]
    assert len({identity.artifact_id(each, TOOLCHAIN) for each in (warp, *others)}) == 5


def test_the_order_of_keys_does_not_count(variants):
    reordered = replace(variants["warp"], operands=dict(reversed(variants["warp"].operands.items())))
    assert identity.artifact_id(reordered, TOOLCHAIN) == identity.artifact_id(variants["warp"], TOOLCHAIN)


def test_the_label_counts_because_it_names_the_kernels_symbol(variants, monkeypatch):
    before = identity.artifact_id(variants["warp"], TOOLCHAIN)
    monkeypatch.setitem(identity._SHORT, "bfloat", "brain")
    assert identity.artifact_id(variants["warp"], TOOLCHAIN) != before


@pytest.mark.parametrize("change", [{"dsl": "5.0"}, {"cuda": 12}, {"cpu": "other"}, {"fingerprint": "1" * 20}])
def test_the_toolchain_counts(variants, change):
    other = replace(TOOLCHAIN, **change)
    assert identity.artifact_id(variants["warp"], other) != identity.artifact_id(variants["warp"], TOOLCHAIN)


def test_the_fingerprint_follows_the_linker_and_not_its_path(tmp_path, monkeypatch):
    def fingerprint(name, version):
        monkeypatch.setenv("CC", f"sh '{write(tmp_path / name, f'echo {version}')}'")
        return toolchain.detect().fingerprint

    assert fingerprint("a", 1) == fingerprint("b", 1) != fingerprint("a", 2)
