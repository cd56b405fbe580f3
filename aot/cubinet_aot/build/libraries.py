"""What a user's kernel imports besides its own files, Python and the DSL: installed packages, and Cubinet."""

import ast
import csv
import importlib.util
import sys
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cubinet.format.schema import sha256
from cubinet_aot.build import own_sources
from cubinet_aot.manifest.custom_sources import package_of
from cubinet_aot.manifest.imports import Import, imports_of

_ADDED_TO_THE_DSL = ("cutlass.operators", "cutlass.kernels")  # by a package that is not part of the toolchain
_NO_LIBRARY = {*sys.stdlib_module_names, *own_sources.ROOTS, "cutlass", "torch"}  # a worker cannot import torch


class Libraries(NamedTuple):
    digests: dict[str, str]  # by installed package, or by module of Cubinet's
    places: set[Path]  # the files and folders that those packages installed
    strays: list[str]  # modules that could be imported, but that no installed package accounts for


def is_within(path: Path, places: Collection[Path]) -> bool:
    return path in places or any(parent in places for parent in path.parents)


def location(spec: ModuleSpec) -> Path | None:
    """None for a module without a file, such as a namespace package."""
    return Path(spec.origin) if spec.has_location and spec.origin else None


def _with_requirements(names: Iterable[str]) -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name in found or (package := next(iter(metadata.distributions(name=name)), None)) is None:
            continue
        found[name] = package
        for requirement in map(Requirement, package.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return found


def _outside_imports(sources: Mapping[str, bytes]) -> list[Import]:
    beside = {file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in sources}
    imports = [each for file, text in sources.items() for each in imports_of(ast.parse(text), package_of(file))]
    return [each for each in imports if beside.isdisjoint((each.top, each.module, each.path))]


def used_by(sources: Mapping[str, bytes]) -> Libraries:
    imports = _outside_imports(sources)
    tops = {each.top for each in imports if each.top not in _NO_LIBRARY or each.path.startswith(_ADDED_TO_THE_DSL)}
    providers = metadata.packages_distributions() if tops else {}
    digests = own_sources.digests(imports)
    places: set[Path] = set()
    for name, package in _with_requirements(name for top in tops for name in providers.get(top, ())).items():
        # A wheel's RECORD holds a hash of each of its files. Its scripts and metadata vary with the installer.
        rows = [row for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]
        hashes = {file: digest for file, digest, _ in rows if digest and not file.startswith("..")}
        places.update(Path(str(package.locate_file(top))) for top in {file.partition("/")[0] for file in hashes})
        files = sorted(f"{file} {digest}" for file, digest in hashes.items() if ".dist-info/" not in file)
        digests[f"package {name}"] = sha256("\n".join([package.version, *files]).encode())
    strays = [top for top in sorted(tops - _NO_LIBRARY) if _is_stray(top, places)]
    return Libraries(digests, places, strays)


def _is_stray(top: str, places: Collection[Path]) -> bool:
    spec = importlib.util.find_spec(top)
    if spec is None:
        return False
    path = location(spec)
    paths = [path] if path else map(Path, spec.submodule_search_locations or ())
    return not all(is_within(each, places) for each in paths)
