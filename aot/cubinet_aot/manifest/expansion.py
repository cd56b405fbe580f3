"""Reads manifests and expands them to variants."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cubinet.format.schema import Graph, Variant
from cubinet_aot.errors import ManifestError
from cubinet_aot.families import FAMILIES
from cubinet_aot.families.request import CopyRequest, GemmRequest, Unsupported
from cubinet_aot.manifest import custom
from cubinet_aot.manifest.epilogue_files import EpilogueFiles
from cubinet_aot.manifest.file import MAX_VARIANTS, at_key, read_toml, tables, values_of
from cubinet_aot.manifest.values import KEYS, not_among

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
    sources: dict[str, dict[str, bytes]] = field(default_factory=dict)  # users' kernels' files, by digest
    dropped: int = 0

    def add(self, variant: Variant, entry: str, where: str) -> None:
        self.variants.setdefault(msgspec.json.encode(variant, order="deterministic"), (variant, set()))[1].add(entry)
        if len(self.variants) > MAX_VARIANTS:
            raise ManifestError(f"{where}: this takes the build past the limit of {MAX_VARIANTS} variants")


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
    expansion = Expansion()
    for kernel in custom.kernels(paths):
        expansion.sources[kernel.signature.source] = kernel.sources
        for variant in kernel.variants():
            expansion.add(variant, kernel.signature.name, kernel.where)
    if not entries and not expansion.variants:
        raise ManifestError(f"{paths[0]}: has no [[gemm]], [[copy]] or [[custom]] entry, so there is nothing to build")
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
            expansion.add(variant, entry.name, entry.where)
    if not served:
        raise ManifestError(f"{entry.where}: yields no variant: {'; '.join(reasons)}")


def _entries(path: Path, files: EpilogueFiles) -> list[Entry]:
    document, entries = read_toml(path), []
    for key in document:
        if key not in (allowed := ("arch", *KEYS, "custom", "workload")):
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
    if not entries and not document.keys() & {"custom", "workload"}:
        raise ManifestError(f"{path}: has no {' or '.join(f'[[{op}]]' for op in KEYS)} entry")
    return entries
