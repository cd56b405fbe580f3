"""Checks a bundle's files against its index."""

from pathlib import Path

from cubinet.errors import BundleError
from cubinet.format.bundle import Catalog
from cubinet.format.schema import CUBIN_FILE, LIBRARY_FILE, META_FILE, Artifact
from cubinet_aot.build.cubin import capability_of, inspect_cubin


def faults(catalog: Catalog, artifact: Artifact) -> list[str]:
    """What is wrong with an artifact's files. Nothing, if they are as the index lists them."""
    found: list[str] = []
    paths: dict[str, Path] = {}
    for name in (LIBRARY_FILE, CUBIN_FILE, META_FILE):
        try:
            paths[name] = catalog.checked_file(artifact, name)
        except BundleError as error:
            found.append(str(error))
    if CUBIN_FILE in paths:
        capability = inspect_cubin(paths[CUBIN_FILE].read_bytes()).capability
        if capability != capability_of(artifact.arch):
            found.append(f"{paths[CUBIN_FILE]} is for sm_{capability}, and the index says {artifact.arch}")
    return found
