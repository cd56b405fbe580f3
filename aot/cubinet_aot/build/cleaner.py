"""Deletes the artifacts that nothing uses, and what interrupted builds left."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.bundle import Bundle, Catalog
from cubinet.format.schema import INDEX_FILE, META_FILE
from cubinet_aot import disk
from cubinet_aot.build import store
from cubinet_aot.build.ownership import is_artifact

_LISTED_ID = re.compile(rb'"id": ?"([0-9a-f]{20})"')


class Report(NamedTuple):
    """`in_use` counts the unlisted artifacts that were kept for a process that has an earlier index open."""

    removed: int
    in_use: int


def clean(bundle: Path | None, cache: Path | None) -> Report:
    """Keeps, in both, what the bundle lists. With no bundle, the cache is emptied."""
    if cache and (cache / INDEX_FILE).exists():
        raise ArgumentError(f"{cache} is a bundle, not a cache")
    listed: set[str] = set()
    in_use: set[str] = set()
    removed = 0
    if bundle:
        Bundle(bundle)  # refuses anything else before a lock file is made in it
        with store.alone(bundle):
            listed = {each.id for each in Catalog([Bundle(bundle)]).artifacts()}
            for index in store.indexes_in_use(bundle):
                # It is searched and not decoded, since it may be of another release.
                in_use.update(id.decode() for id in _LISTED_ID.findall(index.read_bytes()))
            removed += _remove_all_but(bundle, listed | in_use)
    if cache and cache.is_dir():
        with store.alone(cache):
            removed += _remove_all_but(cache, listed)
    return Report(removed, len(in_use - listed))


def _remove_all_but(folder: Path, keep: Collection[str]) -> int:
    """Returns how many artifacts went."""
    removed = 0
    for path in sorted(folder.iterdir()):
        if disk.is_partial(path):
            path.unlink()
        elif path.name not in keep and is_artifact(path):
            _remove_artifact(path)
            removed += 1
    return removed


def _remove_artifact(folder: Path) -> None:
    """Whatever else was put in its folder stays."""
    # The record goes last, so that the folder is still known for an artifact's if this is interrupted.
    for name in sorted((store.SEAL_FILE, *store.ARTIFACT_FILES), key=lambda each: each == META_FILE):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()
