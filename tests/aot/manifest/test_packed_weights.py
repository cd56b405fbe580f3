"""A manifest's `weights` and `group_size`, and the format version of what it builds."""

import json

import pytest

import cubinet
from cubinet_aot.errors import ManifestError
from cubinet_aot.manifest import workload
from tests.support import MANIFESTS, command, entry, gemm_entry, synthetic_bundle, variants_of, write
from tests.weights import GROUP_SIZES, PACKINGS


def packed_entry(**keys):
    return entry(**{"arch": "sm_90a", "dtype": "bfloat16", "weights": "int4"} | keys)


def packings_of(manifest):
    return {(each.weights.format, each.weights.group_size) for each in variants_of(manifest) if each.weights}


def test_the_shipped_manifest_has_every_packing():
    assert packings_of(MANIFESTS / "packed.toml") == set(PACKINGS)


@pytest.mark.parametrize(
    ("keys", "packings"),
    [
        ({}, {("int4", size) for size in GROUP_SIZES["int4"]}),
        ({"group_size": [64, "row"]}, {("int4", 64), ("int4", None)}),
        ({"weights": ["E4M3", "float12", "MXFP4"], "group_size": 32}, {("float8_e4m3fn", 32), ("mxfp4", 32)}),
    ],
)
def test_an_entry_builds_the_packings_that_it_names(tmp_path, keys, packings):
    assert packings_of(write(tmp_path / "m.toml", packed_entry(**keys))) == packings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weights": "int3"}, "weights"),
        ({"group_size": 96}, "group_size"),
        ({"group_size": 128.0}, "group_size"),
        ({"weights": "mxfp4", "group_size": 128}, "mxfp4 has a group_size of 32"),
        ({"weights": None, "group_size": 128}, "group_size only for packed weights"),
        ({"dtype": "float32"}, "16-bit floats"),
        ({"epilogue": "alpha_beta"}, "epilogues of linear"),
    ],
)
def test_a_wrong_entry_says_why(tmp_path, keys, message):
    with pytest.raises(ManifestError, match=message):
        variants_of(write(tmp_path / "m.toml", packed_entry(**keys)))


def test_a_workload_has_the_usual_group_size_and_check_tells_the_others_apart(tmp_path):
    def gaps(**keys):
        path = write(tmp_path / "w.toml", entry("workload", weights="int4", shape=[2880, 2880], m=[1, 999], **keys))
        return command("check", bundle, path, "--arch=sm_90", "--json").json["gaps"]

    bundle = synthetic_bundle(tmp_path, write(tmp_path / "m.toml", packed_entry(group_size=128)))
    assert not gaps()
    assert "group_size = 64" in gaps(group_size=64)[0]["reason"]
    assert 'epilogue = "gated"' in gaps(op="gated_linear")[0]["reason"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"group_size": 64}, "float12 has a group_size of row"), ({"dtype": "float32"}, "packed weight needs")],
)
def test_a_wrong_workload_says_why(tmp_path, keys, message):
    with pytest.raises(ManifestError, match=message):
        workload.cases([write(tmp_path / "m.toml", entry("workload", weights="float12", shape=[8, 8], m=1, **keys))])


@pytest.mark.parametrize(("entries", "version"), [([gemm_entry()], 1), ([gemm_entry(), packed_entry()], 2)])
def test_only_packed_weights_raise_a_bundles_version(tmp_path, entries, version):
    index = (synthetic_bundle(tmp_path, write(tmp_path / "m.toml", *entries)) / "index.json").read_text()
    assert json.loads(index)["format"] == version and ('"weights"' in index) == (version == 2)
    assert cubinet.load(tmp_path).find()
