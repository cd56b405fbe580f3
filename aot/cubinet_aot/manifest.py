"""Reads manifests and expands them to variants."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cubinet.schema import Graph, Variant
from cubinet_aot.epilogue_files import EpilogueFiles
from cubinet_aot.errors import ManifestError
from cubinet_aot.families import FAMILIES
from cubinet_aot.families.request import CopyRequest, GemmRequest, Unsupported
from cubinet_aot.manifest_values import KEYS, LIST_VALUED, BadValue, Parser, not_among

MAX_BYTES = 4 * 2**20
MAX_VARIANTS = 100_000
_REQUESTS: dict[str, Any] = {"gemm": GemmRequest, "copy": CopyRequest}


class Entry(NamedTuple):
    """One `[[gemm]]` or `[[copy]]`, with every key as a list of checked values."""

    where: str
    op: str
    name: str
    axes: dict[str, list[Any]]


@dataclass
class Expansion:
    """The distinct variants, by their canonical JSON, with the names of the entries that asked for each."""

    variants: dict[bytes, tuple[Variant, set[str]]] = field(default_factory=dict)
    dropped: int = 0


def expand(paths: Sequence[Path]) -> Expansion:
    files = EpilogueFiles()
    entries = [entry for path in paths for entry in _entries(path, files)]
    combinations, graphs = 0, dict[str, tuple[Graph, str]]()
    for entry in entries:
        combinations += math.prod(map(len, entry.axes.values()))
        if combinations > MAX_VARIANTS:
            raise ManifestError(
                f"{entry.where}: this makes {combinations} combinations, and the limit is {MAX_VARIANTS}"
            )
        for graph in filter(None, entry.axes.get("epilogue", [])):
            first, where = graphs.setdefault(graph.name, (graph, entry.where))
            if first != graph:
                raise ManifestError(f"{entry.where}: the epilogue {graph.name} has another definition in {where}")
    if not entries:
        raise ManifestError(f"{paths[0]}: has no [[gemm]] or [[copy]] entry, so there is nothing to build")
    expansion = Expansion()
    for entry in entries:
        _expand_entry(entry, expansion)
    return expansion


def _expand_entry(entry: Entry, expansion: Expansion) -> None:
    reasons: dict[str, None] = {}
    served = False
    for values in itertools.product(*entry.axes.values()):
        request = _REQUESTS[entry.op](**dict(zip(entry.axes, values, strict=True)))
        found: list[Variant] = []
        for name, family in FAMILIES.items():
            if family.op == entry.op and request.family in (None, name):
                try:
                    found += family.variants(request)
                except Unsupported as refusal:
                    reasons[f"the {name} family {refusal}"] = None
        served, expansion.dropped = served or bool(found), expansion.dropped + (not found)
        for variant in found:
            key = msgspec.json.encode(variant, order="deterministic")
            expansion.variants.setdefault(key, (variant, set()))[1].add(entry.name)
        if len(expansion.variants) > MAX_VARIANTS:
            raise ManifestError(f"{entry.where}: this takes the build past the limit of {MAX_VARIANTS} variants")
    if not served:
        raise ManifestError(f"{entry.where}: yields no variant: {'; '.join(reasons)}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ManifestError(f"{path}: is larger than the limit of {MAX_BYTES} bytes")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ManifestError(f"{path}: is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{path}: is not valid TOML: {error}") from error


@contextmanager
def at_key(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise ManifestError(f"{where}: {key}: {error}") from error


def tables(document: dict[str, Any], kind: str, path: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each `[[kind]]` table: where it is, its name, and its other keys."""
    found = document.get(kind, [])
    for number, table in enumerate(found if isinstance(found, list) else [found], 1):
        if not isinstance(table, dict):
            raise ManifestError(f"{path}: {kind} must be a table, written [[{kind}]]")
        name = table.get("name", kind)
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 100:
            raise ManifestError(f"{path}: [[{kind}]] {number}: name: {name!r:.80} is not 1 to 100 printable characters")
        where = f"{path}: [[{kind}]] {repr(name) if 'name' in table else number}"
        yield where, name.strip(), {key: value for key, value in table.items() if key != "name"}


def _entries(path: Path, files: EpilogueFiles) -> list[Entry]:
    document, entries = read_toml(path), []
    for key in document:
        if key not in (allowed := ("arch", *KEYS, "workload")):
            raise ManifestError(f"{path}: the key {not_among(key, allowed)}")
    if "arch" in document:
        values_of(str(path), KEYS["gemm"], "arch", document["arch"])
    for op in KEYS:
        for where, name, table in tables(document, op, path):
            table = ({"arch": document["arch"]} if "arch" in document else {}) | table
            axes = {key: values_of(where, KEYS[op], key, value) for key, value in table.items()}
            for key in ("arch", "dtype"):
                if key not in axes:
                    with at_key(where, f"the key {key} is missing"):
                        KEYS[op][key]("")
            if "epilogue" in axes:
                with at_key(where, "epilogue"):
                    axes["epilogue"] = [files.graph(reference, path.parent) for reference in axes["epilogue"]]
            entries.append(Entry(where, op, name, axes))
    if not entries and "workload" not in document:
        raise ManifestError(f"{path}: has no {' or '.join(f'[[{op}]]' for op in KEYS)} entry")
    return entries


def values_of(where: str, keys: Mapping[str, Parser], key: str, value: Any) -> list[Any]:
    """One key of an entry as a list of checked values, whether it was written as a list or not."""
    if key not in keys:
        raise ManifestError(f"{where}: the key {not_among(key, ('name', *keys))}")
    if value == []:
        raise ManifestError(f"{where}: {key}: the list is empty, so the entry yields no variant")
    is_many = isinstance(value, list) and (key not in LIST_VALUED or isinstance(value[0], list))
    with at_key(where, key):
        return list(dict.fromkeys(map(keys[key], value if is_many else [value])))
