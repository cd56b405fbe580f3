"""Seeded properties of reading manifests and indexes: any input is taken, or refused with an error of ours."""

import copy
import json
import math
import random
import shutil
import tomllib
from datetime import date

import msgspec
import pytest

import cubinet
from cubinet.format.schema import Variant
from cubinet.format.view import View
from cubinet_aot.build.job import Job
from cubinet_aot.errors import ManifestError
from cubinet_aot.families import kinds
from cubinet_aot.families.kinds import KINDS
from cubinet_aot.manifest import file as manifest_file
from cubinet_aot.manifest import workload
from cubinet_aot.manifest.expansion import expand
from tests.support import MANIFESTS, ROOT, TOOLCHAIN, entry, synthetic_bundle, variants_of, write

ODD = [0, -1, 1, 3, 64, 2**31, 2**63 - 1, 2**70, 0.5, True, "", "x", "é", "any", "float32", [], [[]], [1], [0, 0], {}]
ODD_IN_TOML = [*ODD, math.inf, math.nan, date(2020, 1, 1), "\0.py:f", "x" * 300 + ".py:f", ".json", {"from": 1}]
EVERY_KIND = """
[[gemm]]
dtype = ["bfloat16", "int8"]
family = ["hopper", "warp"]
epilogue = ["bias"]
tile = [[64, 64, 64]]
cluster = [1, 1, 1]
stages = 3

[[copy]]
dtype = "uint8"
tile = [32, 32]

[[workload]]
shape = [64, 64]
m = [1, { from = 2, to = 9 }]
"""


def places(value):
    """Each container and key in a document."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def mutations(document, values):
    """The document with one value replaced or removed, in every way."""
    for index in range(len(places(document))):
        for value in [*values, ...]:
            container, key = places(changed := copy.deepcopy(document))[index]
            if value is ...:
                del container[key]
            else:
                container[key] = value
            yield changed


def test_any_value_in_a_manifest_makes_jobs_or_a_manifest_error(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/add.py", tmp_path)
    path, taken, refused = write(tmp_path / "m.toml"), 0, 0
    documents = map(tomllib.loads, [(ROOT / "examples/add.toml").read_text(), f'arch = "sm_90a"\n{EVERY_KIND}'])
    for changed in [each for document in documents for each in mutations(document, ODD_IN_TOML)]:
        monkeypatch.setattr(manifest_file.tomllib, "loads", lambda _, changed=changed: changed)
        try:
            variants, _ = variants_of(path), workload.cases([path])
        except ManifestError as error:
            assert str(error).startswith(f"{path}: ")
            refused += 1
        else:
            jobs = [Job("", kinds.label(each), "", each, TOOLCHAIN, False) for each in variants]
            assert msgspec.json.decode(msgspec.json.encode(jobs), type=list[Job]) == jobs
            taken += 1
    assert taken > 100 and refused > 1000


@pytest.mark.parametrize("seed", range(4))
def test_a_variant_is_what_its_entry_asked_for(tmp_path, seed):
    generator, served = random.Random(seed), 0
    choices = {key: parser.schema["enum"] for key, parser in KINDS["gemm"].keys.items() if "enum" in parser.schema}
    for _ in range(300):
        keys = ["arch", "dtype", *generator.sample(sorted(choices), 3)]
        asked = {key: KINDS["gemm"].keys[key](generator.choice(choices[key])) for key in keys}
        try:
            variants = variants_of(write(tmp_path / "m.toml", entry(**asked)))
        except ManifestError as error:
            assert "yields no variant: the " in str(error)
            continue
        served += 1
        for variant in variants:
            a, b, out = (variant.operands[name] for name in ("a", "b", "out"))
            found = {"dtype": a.dtype, "b_dtype": b.dtype, "out_dtype": out.dtype}
            found |= {key: getattr(variant, key) for key in ("arch", "family", "accumulator", "precision")}
            if variant.weights:
                found |= {"weights": variant.weights.format, "group_size": variant.weights.group_size or "row"}
            assert all(asked[key] == found[key] for key in asked.keys() & found.keys()), asked
            layouts = {"a_layout": a.layout, "b_layout": b.layout, "out_layout": out.layout}
            assert all(layouts[key] in (asked[key], "any") for key in asked.keys() & layouts.keys()), asked
    assert served > 20


@pytest.mark.parametrize("path", [*MANIFESTS.glob("*.toml"), *ROOT.glob("examples/*.toml")], ids=lambda path: path.name)
def test_an_index_gives_back_the_variants_that_went_in(tmp_path, path):
    def canonical(artifact):
        variant = Variant(**{name: getattr(artifact, name) for name in Variant.__struct_fields__})
        return msgspec.json.encode(variant, order="deterministic")

    found = cubinet.load(synthetic_bundle(tmp_path, path)).find()
    assert sorted(map(canonical, found)) == sorted(expand([path]).variants)


def test_any_value_in_an_index_is_read_or_a_bundle_error(tmp_path):
    keys = entry(arch="sm_90a", dtype="bfloat16", epilogue="bias", tile=[128, 256], schedule="cooperative")
    index = synthetic_bundle(tmp_path, write(tmp_path / "m.toml", keys)) / "index.json"
    x, taken, refused = View.dense((64, 64), "bfloat16"), 0, 0
    for changed in mutations(json.loads(index.read_bytes()), [*ODD, None]):
        write(index, json.dumps(changed))
        try:
            cubinet.load(tmp_path).explain("linear", x, x, arch="sm_90")
            taken += 1
        except cubinet.BundleError:
            refused += 1
    assert taken > 100 and refused > 1000
