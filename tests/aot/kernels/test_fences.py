"""Ordinary accesses to shared memory and TMA's are ordered only by a proxy fence. No GPU test shows a missing one."""

import re
import subprocess
import sys

import pytest

from tests.support import write

# In a process of its own, so that the tests' one stays free of the compiler.
PRINT_PTX = """
import pkgutil
import sys
from pathlib import Path

sys.modules["torch"] = None
from cutlass import cute

from cubinet_aot.families import FAMILIES
from cubinet_aot.families.request import GemmRequest

name, dtype, weights, m, n = sys.argv[1:]
request = GemmRequest("sm_90a", dtype, tile=(int(m), int(n)), weights=weights)
kernel = pkgutil.resolve_name(FAMILIES[name].kernel)(next(FAMILIES[name].variants(request)))
options = "--enable-tvm-ffi --keep-ptx --divmod-semantics=legacy --gpu-arch sm_90a --dump-dir ."
cute.compile(kernel, *kernel.fake_arguments(), options=options)
print(next(Path().glob("*.ptx")).read_text())
"""
FENCE = r"fence\.proxy\.async"


def steps(folder, dtype, tile, family="hopper", weights="plain", **patterns):
    """The names of the patterns that a Hopper GEMM's PTX matches, in its order. A run of one name counts once."""
    script = write(folder / "print_ptx.py", PRINT_PTX)
    ptx = subprocess.check_output(
        [sys.executable, script, family, dtype, weights, *map(str, tile)], cwd=folder, text=True
    )
    names = [match.lastgroup for match in re.finditer("|".join(f"(?P<{k}>{v})" for k, v in patterns.items()), ptx)]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


@pytest.mark.parametrize(
    "design",
    [
        ("float32", (8, 64)),
        ("bfloat16", (16, 128), "packed_narrow", "int4"),
        ("bfloat16", (64, 128), "packed_wide", "int4"),
    ],
    ids=["float32", "packed_narrow", "packed_wide"],
)
def test_reads_are_fenced_before_their_stage_is_released(tmp_path, design):
    release = r"mbarrier\.arrive\.shared(::cta)?\.b64"  # by the lanes that read
    found = steps(tmp_path, *design, read=r"ld\.shared|ldmatrix", fence=FENCE, release=release)
    assert found.count("release") == 1
    assert found[: found.index("release")][-2:] == ["read", "fence"]


def test_a_staging_buffer_is_free_before_it_is_written_and_fenced_before_it_is_stored(tmp_path):
    wait, store = r"cp\.async\.bulk\.wait_group\.read", r"cp\.async\.bulk\.tensor\.3d\.global"
    found = steps(tmp_path, "bfloat16", (64, 128), wait=wait, write="stmatrix", fence=FENCE, store=store)
    assert found == ["wait", "write", "fence", "store"] * 2 + ["wait"]
