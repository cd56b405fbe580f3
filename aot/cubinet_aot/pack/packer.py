"""Turns a bundle into a wheel: an importable package with `index.json` beside its `__init__.py`."""

import io
import keyword
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from packaging.tags import Tag
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from cubinet.errors import ArgumentError, BundleError
from cubinet.format.bundle import Bundle, Catalog
from cubinet.format.schema import CUBIN_FILE, INDEX_FILE, LIBRARY_FILE, META_FILE, Artifact, sha256
from cubinet.selection.device import Device
from cubinet_aot.build import store
from cubinet_aot.pack.wheel_file import wheel
from cubinet_aot.verify.files import faults

_OLDEST_GLIBC = 17  # the minor version from which manylinux covers every CPU
_FAULTS_SHOWN = 10
_TAKEN = {"cubinet", "cubinet_aot", "msgspec", "torch", "tvm_ffi", "apache_tvm_ffi", *sys.stdlib_module_names}


class Report(NamedTuple):
    """`digest` is that of the packed index, for `cubinet.load(digest=...)`."""

    wheel: str
    package: str
    artifacts: int
    digest: str


def _package(name: str) -> str:
    try:
        package = canonicalize_name(name, validate=True).replace("-", "_")
    except InvalidName:
        package = ""
    if not (name.isascii() and package.isidentifier()) or len(name) > 100:
        raise ArgumentError(
            f"--name {name!r:.120} must be up to 100 ASCII letters, digits, '-', '_' and '.', "
            "starting with a letter and ending in a letter or digit"
        )
    if package in _TAKEN or keyword.iskeyword(package):
        raise ArgumentError(f"--name {name!r} would be imported as {package}, which Python or Cubinet already uses")
    return package


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise ArgumentError(f"--version {text!r:.80} is not a Python package's version, such as 1.2.0") from None


def _chosen(artifacts: list[Artifact], archs: Sequence[str]) -> list[Artifact]:
    kept: set[str] = set()
    for arch in archs:
        # The packing machine need not be like the serving one.
        device = Device.typical(arch)
        usable = {each.id for each in artifacts if not device._replace(cpu=each.toolchain.cpu).refusal(each)}
        if not usable:
            built = ", ".join(sorted({each.arch for each in artifacts}))
            raise ArgumentError(f"--arch {arch}: no artifact runs on it; the bundle is built for {built}")
        kept |= usable
    return [each for each in artifacts if not archs or each.id in kept]


def _index(catalog: Catalog, artifacts: Sequence[Artifact]) -> bytes:
    """Of only these artifacts, with the tuning rows that name them."""
    ids, tuning = {each.id for each in artifacts}, {}
    for gpu in catalog.bundles[0].index.tuning:
        rows = {key: [row for row in rows if row.artifact in ids] for key, rows in catalog.tuning(gpu).items()}
        if table := {key: kept for key, kept in rows.items() if kept}:
            tuning[gpu] = table
    with tempfile.TemporaryDirectory() as scratch:
        store.write_index(Path(scratch), artifacts, tuning)
        return Path(scratch, INDEX_FILE).read_bytes()


def _glibc_needs(library: bytes) -> Iterator[int]:
    for section in ELFFile(io.BytesIO(library)).iter_sections():
        if isinstance(section, GNUVerNeedSection):
            names = (need.name for _, needs in section.iter_versions() for need in needs)
            yield from (int(match[1]) for name in names if (match := re.match(r"GLIBC_2\.(\d+)", name)))


def _tag(artifacts: Sequence[Artifact], files: dict[str, bytes]) -> Tag:
    """Artifacts use no Python ABI, only a CPU and a C library."""
    cpus = sorted({each.toolchain.cpu for each in artifacts})
    if cpus not in (["x86_64"], ["aarch64"]):
        raise BundleError(f"a wheel is for x86_64 or for aarch64, and the bundle is built for {' and '.join(cpus)}")
    needs = [minor for each in artifacts for minor in _glibc_needs(files[f"{each.id}/{LIBRARY_FILE}"])]
    return Tag("py3", "none", f"manylinux_2_{max([_OLDEST_GLIBC, *needs])}_{cpus[0]}")


def pack(bundle: Path, name: str, version: str, archs: Sequence[str], folder: Path) -> Report:
    package, release, catalog = _package(name), _version(version), Catalog([Bundle(bundle)])
    if not (listed := list(catalog.artifacts())):
        raise BundleError(f"{bundle} has no artifacts")
    artifacts = _chosen(listed, archs)
    if found := [fault for artifact in artifacts for fault in faults(catalog, artifact)]:
        raise BundleError("\n".join([f"{bundle} has {len(found)} faults, so it is not packed", *found[:_FAULTS_SHOWN]]))
    files = {
        f"{each.id}/{file}": catalog.checked_file(each, file).read_bytes()
        for each in artifacts
        for file in (LIBRARY_FILE, CUBIN_FILE, META_FILE)
    }
    files[INDEX_FILE] = _index(catalog, artifacts)
    files["__init__.py"] = f'"""GPU kernels. Open them with cubinet.load(package="{package}")."""\n'.encode()
    headers = [
        f"Summary: Cubinet kernels for {', '.join(sorted({each.arch for each in artifacts}))}",
        # Artifacts hold NVIDIA's object code, which may not be redistributed. PyPI refuses this classifier.
        "Classifier: Private :: Do Not Upload",
    ]
    file, data = wheel(package, release, _tag(artifacts, files), headers, files)
    store.write_file(folder / file, data, folder)
    return Report(str(folder / file), package, len(artifacts), sha256(files[INDEX_FILE]))
