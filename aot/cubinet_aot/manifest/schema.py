"""The manifests' JSON Schema, for editors: python -m cubinet_aot.manifest.schema > manifests/schema.json"""

import json
from collections.abc import Mapping, Sequence

import msgspec

from cubinet_aot.families.kinds import ARCH, KINDS, Kind
from cubinet_aot.families.values import Parser, Schema
from cubinet_aot.manifest import custom, workload
from cubinet_aot.manifest.file import MAX_NAME

_NAME: Schema = {"type": "string", "minLength": 1, "maxLength": MAX_NAME}


def _one_or_many(one: Schema) -> Schema:
    return {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}


def _object(properties: Mapping[str, object], required: Sequence[str] = ()) -> Schema:
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


def _entry(keys: Mapping[str, Parser[object]], required: Sequence[str]) -> Schema:
    return _object({"name": _NAME} | {key: _one_or_many(parser.schema) for key, parser in keys.items()}, required)


def _kind(kind: Kind) -> Schema:
    return _entry(kind.keys, [key for key in kind.required if key != "arch"])  # which the file may give instead


def text() -> str:
    arch = _one_or_many(ARCH.schema)
    _, parts = msgspec.json.schema_components([custom.Table], ref_template="#/definitions/{name}")
    table = parts.pop(custom.Table.__name__)
    entries = {op: _kind(kind) for op, kind in KINDS.items()} | {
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
