"""What an artifact is called: an id that covers all that shapes its bytes, and a readable label."""

import ast
import re
from functools import cache
from pathlib import Path

import msgspec

from cubinet.epilogue.built_in import is_users
from cubinet.format import schema
from cubinet.format.schema import Toolchain, Variant, sha256
from cubinet_aot.families import FAMILIES

_ROOTS = {"cubinet": Path(schema.__file__).parents[1], "cubinet_aot": Path(__file__).parents[1]}
_COMPILER = "cubinet_aot.build.compiler"  # holds the compiler's and the linker's flags
_SHORT = {"bfloat": "bf", "float8_": "", "float": "f", "uint": "u", "int": "i"}


@cache
def _parsed(module: str) -> tuple[str, list[str]] | None:
    """A digest of one of our modules, blind to comments and layout, and the names that it imports."""
    package, *parts = module.split(".")
    if (
        package not in _ROOTS
        or not parts
        or not (path := _ROOTS[package].joinpath(*parts).with_suffix(".py")).is_file()
    ):
        return None
    tree = ast.parse(path.read_bytes())
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    names = [
        name
        for node in imports
        for name in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
    return sha256(ast.dump(tree).encode()), names


@cache
def source_digests(family: str) -> dict[str, str]:
    """By module: the family's kernel, the code that compiles it, and all of ours that they import."""
    digests, pending = {}, [FAMILIES[family].kernel.partition(":")[0], _COMPILER]
    while pending:
        if (module := pending.pop()) not in digests and (parsed := _parsed(module)):
            digests[module] = parsed[0]
            pending += parsed[1]
    if fingerprint := FAMILIES[family].fingerprint:
        digests["foreign"] = fingerprint()
    return digests


def artifact_id(variant: Variant, toolchain: Toolchain) -> str:
    # The label is in the bytes too, as the kernel's symbol.
    parts = [variant, label(variant), toolchain, source_digests(variant.family)]
    return sha256(msgspec.json.encode(parts, order="deterministic"))[:20]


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
