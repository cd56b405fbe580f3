"""One row of `KINDS`, with a family, is all that manifests and builds need of a new kind of artifact."""

import json
from typing import NamedTuple

import pytest

from cubinet.format.schema import Design, Operand, Variant
from cubinet_aot.families import FAMILIES, kinds
from cubinet_aot.families.request import Family
from cubinet_aot.families.values import extents, word
from cubinet_aot.manifest import schema
from tests.support import entry, variants_of


class NormRequest(NamedTuple):
    arch: str
    dtype: str
    block: tuple[int, ...] = (128,)
    family: str | None = None


def norms(request):
    operands = {name: Operand(request.dtype, "row", 16) for name in ("x", "out")}
    yield Variant(
        op="norm", family="norm", arch=request.arch, operands=operands, design=Design(request.block, "norm", 4)
    )


@pytest.fixture
def norm(monkeypatch):
    keys = {"arch": kinds.ARCH, "dtype": word("float16"), "block": extents((1,), "[128]")}
    monkeypatch.setitem(kinds.KINDS, "norm", kinds.Kind(keys, NormRequest, lambda variant: ["rms"]))
    monkeypatch.setitem(FAMILIES, "norm", Family("norm", FAMILIES["rows"].kernel, norms))


def test_a_new_kind_is_read_labelled_and_built(norm, project):
    project.write(
        'arch = "sm_80"', entry("norm", dtype="fp16", block=[[64], [256]]), entry("norm", dtype="half", block=[64])
    )
    labels = [kinds.label(variant) for variant in variants_of(project.manifest)]
    assert labels == ["norm_f16_rr_64_rms_sm_80", "norm_f16_rr_256_rms_sm_80"]
    assert project.build()["compiled"] == 2
    assert list(json.loads((project.bundle / "index.json").read_bytes())["groups"]) == ["norm float16 float16"]
    assert json.loads(schema.text())["definitions"]["norm"]["required"] == ["dtype"]
