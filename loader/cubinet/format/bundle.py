"""Reads bundles: the index at once, a group's rows on first use, a file only with its digest checked."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from cubinet.errors import BundleError, NoKernelError
from cubinet.format.schema import (
    FORMAT_VERSION,
    INDEX_FILE,
    LIBRARY_FILE,
    META_FILE,
    Artifact,
    Graph,
    Index,
    Row,
    Signature,
    Tuned,
    custom_group,
    sha256,
)

_OPERANDS = {"gemm": {"a", "b", "out"}, "copy": {"src", "out"}}


class _Version(msgspec.Struct):
    format: int


def listed(meta: bytes, name: str) -> Artifact:
    """An artifact as a bundle lists it: under its manifest's name, and with a digest of `meta.json` too."""
    artifact = msgspec.json.decode(meta, type=Artifact)
    return msgspec.structs.replace(artifact, name=name, digests=artifact.digests | {META_FILE: sha256(meta)})


def _is_sound(row: Row) -> bool:
    """Whether selection can work with it. That it is also true is checked before its code is loaded."""
    operands = {each.name for each in row.signature.tensors} if row.signature else _OPERANDS.get(row.op)
    design = row.design
    if row.op == "gemm" and (len(design.tile) != 3 or design.stages < 2 or design.warps < 1):
        return False
    return row.operands.keys() == operands and min(row.resources.shared_memory, *design.cluster) >= 0


class Bundle:
    """One directory of artifacts, as its index described it when it was opened."""

    def __init__(self, path: Path, digest: str | None = None) -> None:
        self.path = path.absolute()
        data = self._read(self.path / INDEX_FILE)
        if digest is not None and sha256(data) != digest.lower():
            raise BundleError(f"{self.path / INDEX_FILE} has SHA-256 {sha256(data)}, but {digest} was asked for")
        if (version := self.decode(data, _Version).format) != FORMAT_VERSION:
            raise BundleError(
                f"{self.path} has format version {version}, and this loader reads {FORMAT_VERSION}; upgrade cubinet"
            )
        self.index: Index = self.decode(data, Index)

    def decode(self, data: bytes | msgspec.Raw, kind: Any) -> Any:
        """A part of the index."""
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BundleError(f"{self.path / INDEX_FILE} is damaged: {error}") from error

    def group(self, name: str) -> list[Artifact]:
        artifacts = []
        for row in self.decode(self.index.groups.get(name, b"[]"), list[Row]):
            if row.epilogue is not None and row.epilogue not in self.index.epilogues:
                raise BundleError(f"{self.path / INDEX_FILE} is damaged: it lacks the epilogue {row.epilogue!r}")
            if not _is_sound(row) or row.group != name:
                raise BundleError(f"{self.path / INDEX_FILE} is damaged: {row.id} is no record of {name!r}")
            fields = msgspec.structs.asdict(row)
            fields["epilogue"] = self.index.epilogues.get(row.epilogue)
            artifacts.append(Artifact(**fields))
        return artifacts

    def checked_file(self, artifact: Artifact, name: str) -> Path:
        """The path of one of an artifact's files, once its digest has matched the index."""
        path = self.path / artifact.id / name
        found, expected = sha256(data := self._read(path)), artifact.digests.get(name)
        if found != expected:
            raise BundleError(f"{path} is damaged: its SHA-256 is {found}, and the index says {expected}")
        if name == META_FILE and listed(data, artifact.name) != artifact:
            raise BundleError(f"{self.path / INDEX_FILE} is damaged: its row for {artifact.id} differs from {path}")
        return path

    @staticmethod
    def _read(path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error


class Catalog:
    """The artifacts of several bundles as one."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self.bundles = bundles
        self.epilogues: dict[str, Graph] = {}
        self._groups: dict[str, list[Artifact]] = {}
        self._homes: dict[str, Bundle] = {}
        self._libraries: dict[str, Path] = {}
        self._tuning: dict[str, dict[str, list[Tuned]]] = {}
        for bundle in bundles:
            for name, graph in bundle.index.epilogues.items():
                if self.epilogues.setdefault(name, graph) != graph:
                    first = next(other.path for other in bundles if name in other.index.epilogues)
                    raise BundleError(f"the epilogue {name!r} has different definitions in {first} and {bundle.path}")
        for name in {
            name for bundle in bundles[1:] for name in bundle.index.groups if name.startswith(custom_group(""))
        }:
            if len({artifact.signature for artifact in self.group(name)}) > 1:
                paths = " and ".join(str(each.path) for each in bundles if name in each.index.groups)
                raise BundleError(f"the {name} kernel has different definitions in {paths}")

    def signature(self, name: str) -> Signature:
        """Of a user's kernel."""
        for artifact in self.group(custom_group(name)):
            if artifact.signature:
                return artifact.signature
        known = sorted({each.signature.name for each in self.artifacts() if each.signature})
        raise NoKernelError(f"no bundle has a [[custom]] kernel {name!r}; they have {', '.join(known) or 'none'}")

    def group(self, name: str) -> list[Artifact]:
        if name not in self._groups:
            artifacts: dict[str, Artifact] = {}
            for bundle in self.bundles:
                for artifact in bundle.group(name):
                    artifacts.setdefault(artifact.id, artifact)
                    self._homes.setdefault(artifact.id, bundle)
            self._groups[name] = list(artifacts.values())
        return self._groups[name]

    def tuning(self, gpu: str) -> dict[str, list[Tuned]]:
        """The tables for a GPU model. Where bundles have the same problem, the first counts."""
        if gpu not in self._tuning:
            tables = [each.decode(each.index.tuning.get(gpu, b"{}"), dict[str, list[Tuned]]) for each in self.bundles]
            self._tuning[gpu] = {key: rows for table in reversed(tables) for key, rows in table.items()}
        return self._tuning[gpu]

    def artifacts(self) -> Iterable[Artifact]:
        for name in sorted({name for bundle in self.bundles for name in bundle.index.groups}):
            yield from self.group(name)

    def checked_file(self, artifact: Artifact, name: str) -> Path:
        return self._homes[artifact.id].checked_file(artifact, name)

    def library(self, artifact: Artifact) -> Path:
        """The code to load. The row is checked too, because a flipped bit in it could admit a call that breaks it."""
        if artifact.id not in self._libraries:
            path = self.checked_file(artifact, LIBRARY_FILE)
            self.checked_file(artifact, META_FILE)
            self._libraries[artifact.id] = path
        return self._libraries[artifact.id]
