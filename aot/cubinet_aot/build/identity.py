"""What an artifact is called: an id that covers all that shapes its bytes, and a readable label."""

import re
from functools import cache

import msgspec

from cubinet.epilogue.built_in import is_users
from cubinet.format.schema import Toolchain, Variant, sha256
from cubinet_aot.build import own_sources
from cubinet_aot.build.job import UserCode
from cubinet_aot.families import FAMILIES
from cubinet_aot.manifest.imports import Import

_COMPILER = "cubinet_aot.build.compiler"  # holds the compiler's and the linker's flags
_ID_LENGTH = 20
_SHORT = {"bfloat": "bf", "float8_": "", "float": "f", "uint": "u", "int": "i"}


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


def _symbol(text: str) -> str:
    return re.sub(r"\W", lambda match: f"u{ord(match[0]):x}", text, flags=re.ASCII)


def label(variant: Variant) -> str:
    """Distinct for distinct variants, and safe as a symbol."""
    if variant.signature:
        words = [variant.signature.name, *(f"{key}_{value}" for key, value in sorted(variant.constants.items()))]
        return "_".join(["custom", *map(_symbol, words), variant.arch])
    named = sorted(variant.operands.items(), key=lambda pair: (pair[0] == "out", pair[0]))
    design, operands, graph = variant.design, [operand for _, operand in named], variant.epilogue
    dtypes = dict.fromkeys(operand.dtype for operand in operands)
    narrow = "".join(
        f"{name[0]}{operand.alignment}" for name, operand in named if operand.alignment < 16 and operand.layout != "any"
    )
    parts = [
        variant.family,
        *(re.sub("|".join(_SHORT), lambda match: _SHORT[match[0]], dtype) for dtype in dtypes),
        "".join(operand.layout[0] for operand in operands),
        "x".join(map(str, design.tile)),
        design.schedule != variant.family and design.schedule,
        design.cluster != (1, 1, 1) and "c" + "x".join(map(str, design.cluster)),
        design.stages > 1 and f"s{design.stages}",
        variant.op == "gemm" and design.store == "direct" and not design.swap and "direct",
        narrow and f"align_{narrow}",
        variant.accumulator == "float16" and "f16acc",
        variant.block_scaled and "block",
        variant.grouped and "grouped",
        variant.precision != "full" and variant.precision,
        is_users(graph) and "user",
        graph and _symbol(graph.name),
        variant.arch,
    ]
    return "_".join(part for part in parts if part)
