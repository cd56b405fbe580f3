"""Tells Cubinet's files from anyone else's. A name is never proof: only what is proved may be replaced or deleted."""

import re
from pathlib import Path

import msgspec

from cubinet.errors import ArgumentError
from cubinet.format.schema import CUBIN_FILE, ENTRY, INDEX_FILE, LIBRARY_FILE, META_FILE
from cubinet_aot.build.job import SYMBOL_PREFIX
from cubinet_aot.disk import read_if_present

_ID = re.compile(r"[0-9a-f]{20}")
_INDEX_START = re.compile(rb'\{"format":\d+,"epilogues":\{')
# These prove an artifact whose record is damaged, or was never written by an interrupted build of the first release.
_MARKS = {LIBRARY_FILE: f"__tvm_ffi_{ENTRY}\0".encode(), CUBIN_FILE: SYMBOL_PREFIX.encode()}


class _AnyRecord(msgspec.Struct):
    """What `meta.json` holds in every release."""

    id: str
    family: str
    digests: dict[str, str]


class _AnyIndex(msgspec.Struct):
    """What `index.json` holds in every release."""

    format: int
    epilogues: dict[str, msgspec.Raw]
    groups: dict[str, msgspec.Raw]


def _decodes(data: bytes, kind: type) -> bool:
    try:
        msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError):
        return False
    return True


def _read_regular(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def is_artifact(folder: Path) -> bool:
    """Whether a build made this folder, even if it was interrupted or one of the files is damaged."""
    if not _ID.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
        return False
    record = _read_regular(folder / META_FILE)
    if _decodes(record, _AnyRecord) and folder.name.encode() in record:
        return True
    return any(mark in _read_regular(folder / name) for name, mark in _MARKS.items())


def _is_index(data: bytes, folder: Path) -> bool:
    if _INDEX_START.match(data) or _decodes(data, _AnyIndex):
        return True
    # A damaged index is known by the artifacts beside it: it names one, or it is no longer anyone's JSON.
    is_json = _decodes(data, object)
    return any(is_artifact(path) for path in folder.iterdir() if not is_json or path.name.encode() in data)


def require_own_index(bundle: Path) -> None:
    """Refuses a folder whose `index.json` is something else than a bundle's."""
    data = read_if_present(bundle / INDEX_FILE)
    if data is not None and not _is_index(data, bundle):
        raise ArgumentError(
            f"{bundle / INDEX_FILE} is not a Cubinet bundle's index, so it is not replaced; "
            "name another folder with -o, or delete that file"
        )
