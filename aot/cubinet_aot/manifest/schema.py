"""The manifests' JSON Schema, for editors: python -m cubinet_aot.manifest.schema > manifests/schema.json"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from cubinet_aot.manifest import custom, workload
from cubinet_aot.manifest.file import MAX_NAME
from cubinet_aot.manifest.values import KEYS, Parser

Schema = dict[str, Any]
_NAME = {"type": "string", "minLength": 1, "maxLength": MAX_NAME}


def _one_or_many(one: Schema) -> Schema:
    return {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}


def _object(properties: Schema, required: Sequence[str] = ()) -> Schema:
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


def _entry(keys: Mapping[str, Parser], required: Sequence[str]) -> Schema:
    return _object({"name": _NAME} | {key: _one_or_many(parser.schema) for key, parser in keys.items()}, required)


def text() -> str:
    arch = _one_or_many(KEYS["gemm"]["arch"].schema)
    _, parts = msgspec.json.schema_components([custom.Table], ref_template="#/definitions/{name}")
    table = parts.pop(custom.Table.__name__)
    entries = {op: _entry(keys, ["dtype"]) for op, keys in KEYS.items()} | {
        "custom": _object({"name": _NAME} | table["properties"] | {"arch": arch}, table["required"]),
        "workload": _entry(workload.KEYS, workload.REQUIRED),
    }
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Cubinet manifest",
        **_object({"arch": arch} | {kind: _one_or_many({"$ref": f"#/definitions/{kind}"}) for kind in entries}),
        "definitions": entries | parts,
    }
    # Editors match with JavaScript's regular expressions, which lack Python's anchors.
    return json.dumps(schema, indent=2).replace(r"\\A", "^").replace(r"\\Z", "$")


if __name__ == "__main__":
    print(text())
