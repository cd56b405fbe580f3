"""Folders of artifacts on disk: the build cache, and the bundle that a build writes."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from cubinet.format.schema import FORMAT_VERSION, INDEX_FILE, META_FILE, Artifact, Index, Row, sha256

_SEAL = "meta.sha256"  # written last, so that an entry counts only once it is whole
_OURS = re.compile(r"[0-9a-f]{20}|\.partial-[0-9a-f]{16}")


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_file(path: Path, data: bytes, scratch: Path) -> None:
    """Replace `path` in one step, by way of `scratch`, unless it already holds `data`."""
    if _read(path) != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = scratch / f".partial-{secrets.token_hex(8)}"
        try:
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Builds share a folder; cleaning waits to have it alone."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def write_artifact(folder: Path, id: str, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        write_file(folder / id / name, data, folder)


def cache_artifact(cache: Path, id: str, files: Mapping[str, bytes]) -> None:
    write_artifact(cache, id, {**files, _SEAL: sha256(files[META_FILE]).encode()})


def cached_artifact(cache: Path, id: str) -> dict[str, bytes] | None:
    """Its files, or None if any is missing or damaged."""
    meta = _read(cache / id / META_FILE)
    if meta is None or _read(cache / id / _SEAL) != sha256(meta).encode():
        return None
    files = {}
    for name, digest in msgspec.json.decode(meta, type=Artifact).digests.items():
        if (data := _read(cache / id / name)) is None or sha256(data) != digest:
            return None
        files[name] = data
    return files | {META_FILE: meta}


def write_index(bundle: Path, artifacts: Sequence[Artifact], tuning: Mapping[str, Any]) -> None:
    """Publishes the bundle, so every artifact must be in place."""
    groups: dict[str, list[Row]] = {}
    for artifact in sorted(artifacts, key=lambda each: (each.name, each.id)):
        fields = msgspec.structs.asdict(artifact)
        fields["epilogue"] = artifact.epilogue and artifact.epilogue.name
        groups.setdefault(artifact.group, []).append(Row(**fields))
    epilogues = {each.epilogue.name: each.epilogue for each in artifacts if each.epilogue}
    index = Index(FORMAT_VERSION, epilogues, groups, dict(tuning))  # type: ignore[arg-type]
    write_file(bundle / INDEX_FILE, msgspec.json.encode(index, order="deterministic") + b"\n", bundle)


def remove_all_but(folder: Path, keep: Collection[str]) -> int:
    """Delete other artifacts, and what interrupted builds left. Returns how many artifacts went."""
    stale = [path for path in folder.iterdir() if _OURS.fullmatch(path.name) and path.name not in keep]
    folders = [path for path in stale if path.is_dir() and not path.is_symlink()]
    for path in stale:
        if path in folders:
            shutil.rmtree(path)
        elif path.name.startswith("."):
            path.unlink()
    return len(folders)
