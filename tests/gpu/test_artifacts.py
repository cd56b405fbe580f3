"""Every artifact, in every schedule, against float64, with poisoned outputs and guard bytes."""

import json

import pytest

from cubinet_aot.verify.qualify import qualify
from tests.gpu.support import DEFAULT, run_python

PARTS = 16


@pytest.mark.parametrize("part", range(PARTS))
def test_every_artifact_matches_the_reference(kernels, part):
    artifacts = kernels.find(where=lambda each: not each.signature)[part::PARTS]
    assert artifacts
    assert [fault for artifact in artifacts for fault in qualify(kernels, artifact)] == []


def test_verify_runs_a_bundle(tmp_path):
    index = json.loads((DEFAULT / "index.json").read_text())
    index["groups"] = {name: index["groups"][name] for name in ("gemm int8 int32", "copy uint64 uint64")}
    ids = [row["id"] for rows in index["groups"].values() for row in rows]
    for id in ids:
        (tmp_path / id).symlink_to(DEFAULT / id)
    (tmp_path / "index.json").write_text(json.dumps(index))
    report = json.loads(run_python("-m", "cubinet_aot", "verify", str(tmp_path), "--run", "--json"))
    assert report == {"artifacts": len(ids), "run": len(ids), "faults": []}
