"""Which names and versions a wheel of kernels may have."""

import importlib.util
import keyword
import sys
from importlib import metadata

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from cubinet.errors import ArgumentError
from cubinet_aot.pack.wheel_file import GENERATOR

_MAX_NAME = 100
# What a serving machine has, even if the packing one does not.
_TAKEN = {
    *sys.stdlib_module_names,
    *("cubinet", "cubinet_aot", "msgspec", "tvm_ffi", "apache_tvm_ffi", "cuda", "cuda_python", "nvidia"),
    *("torch", "numpy", "triton", "transformers", "vllm", "sglang"),
}


def _is_packed_bundle(distribution: metadata.Distribution) -> bool:
    return GENERATOR in (distribution.read_text("WHEEL") or "").splitlines()


def _installed_rival(package: str) -> str | None:
    """What pip would replace or shadow here. An earlier wheel of these kernels is no rival."""
    names = [package, *metadata.packages_distributions().get(package, ())]
    owners = [distribution for name in names for distribution in metadata.distributions(name=name)]
    for owner in owners:
        if not _is_packed_bundle(owner):
            return f"the installed package {owner.name}"
    # An editable install, or PYTHONPATH, can provide a module that no distribution lists.
    spec = importlib.util.find_spec(package)
    return spec.origin if spec and not owners else None


def package_name(name: str) -> str:
    """The name that the wheel is imported by."""
    try:
        package = canonicalize_name(name, validate=True).replace("-", "_")
    except InvalidName:
        package = ""
    if not (name.isascii() and package.isidentifier()) or len(name) > _MAX_NAME:
        raise ArgumentError(
            f"--name {name!r:.120} must be up to {_MAX_NAME} ASCII letters, digits, '-', '_' and '.', "
            "starting with a letter and ending in a letter or digit"
        )
    is_taken = package in _TAKEN or keyword.iskeyword(package)
    if rival := "Python, Cubinet or a serving engine" if is_taken else _installed_rival(package):
        raise ArgumentError(f"--name {name!r} would be installed as {package}, which {rival} already uses")
    return package


def package_version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise ArgumentError(f"--version {text!r:.80} is not a Python package's version, such as 1.2.0") from None
