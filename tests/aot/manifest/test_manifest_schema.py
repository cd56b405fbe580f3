"""The JSON Schema that editors check manifests with."""

import json
import tomllib

import pytest
from jsonschema import Draft7Validator

from cubinet_aot.manifest import schema as manifest_schema
from tests.aot.manifest.test_manifest import SHIPPED
from tests.support import MANIFESTS, ROOT, entry, gemm_entry

COMMITTED = (MANIFESTS / "schema.json").read_text()
ADD = (ROOT / "examples/add.toml").read_text()


def complaints(text):
    return [error.message for error in Draft7Validator(json.loads(COMMITTED)).iter_errors(tomllib.loads(text))]


def test_the_committed_schema_is_current():
    assert manifest_schema.text() + "\n" == COMMITTED, manifest_schema.__doc__
    Draft7Validator.check_schema(json.loads(COMMITTED))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_manifests_are_valid(path):
    assert complaints(path.read_text(encoding="utf-8")) == []


def test_short_names_and_ranges_are_valid():
    assert complaints(gemm_entry(dtype="bf16") + "[[workload]]\nshape = [8, 8]\nm = [1, { from = 4, to = 9 }]") == []


@pytest.mark.parametrize(
    "text",
    [
        "[[gem]]",
        'arch = "hopper"',
        gemm_entry(dtype=None),
        gemm_entry(dtype=[]),
        gemm_entry(dtypes="float16"),
        gemm_entry(tile=[128]),
        gemm_entry(stages=1),
        entry("copy", dtype="uint8", family="warp"),
        entry("workload", shape=[8, 8]),
        entry("workload", shape=[8, 8], m=0),
        ADD.replace("written", "writen"),
        ADD.replace("float32", "float31"),
        ADD.replace('"x"', '"x y"'),
    ],
)
def test_mistakes_are_caught(text):
    assert complaints(text)
