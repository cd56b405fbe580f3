"""An artifact's id, which covers all that shapes its bytes."""

from functools import cache

import msgspec

from cubinet.format.schema import Toolchain, Variant, sha256
from cubinet_aot.build import own_sources
from cubinet_aot.build.job import UserCode
from cubinet_aot.families import FAMILIES
from cubinet_aot.families.kinds import label
from cubinet_aot.manifest.imports import Import

_COMPILER = "cubinet_aot.build.compiler"  # holds the compiler's and the linker's flags
_ID_LENGTH = 20


@cache
def source_digests(family: str) -> dict[str, str]:
    """By module: the family's kernel, the code that compiles it, and all of ours that they import."""
    kernel, _, _ = FAMILIES[family].kernel.partition(":")
    digests = own_sources.digests(Import(module, None, module) for module in (kernel, _COMPILER))
    if fingerprint := FAMILIES[family].fingerprint:
        digests["foreign"] = fingerprint()
    return digests


def artifact_id(variant: Variant, toolchain: Toolchain, user_code: UserCode | None = None) -> str:
    # The label is in the bytes too, as the kernel's symbol.
    parts = [variant, label(variant), toolchain, source_digests(variant.family)]
    if user_code:  # its files are in the variant's signature
        parts += [user_code.libraries, user_code.strays]
    return sha256(msgspec.json.encode(parts, order="deterministic"))[:_ID_LENGTH]
