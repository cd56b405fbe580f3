"""Today's bundles, under the release's loader."""

import pytest

from tests.support import entry, gemm_entry, run_python, synthetic_bundle, write

COUNT = """
import sys, cubinet
try:
    print(len(cubinet.load(sys.argv[1]).find()), "artifact")
except cubinet.BundleError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("more", "outcome"),
    [("", "1 artifact"), (entry(arch="sm_90a", dtype="bfloat16", weights="int4"), "has format version 2")],
    ids=["plain", "packed"],
)
def test_only_packed_weights_are_refused(release, tmp_path, more, outcome):
    bundle = synthetic_bundle(tmp_path, write(tmp_path / "m.toml", gemm_entry(), more))
    assert outcome in run_python(COUNT, bundle, path=release.source / "loader")
