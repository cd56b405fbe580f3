"""The keys of a manifest's entries, and how their values may be spelled."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cubinet.epilogue.built_in import BUILT_IN
from cubinet.format.dtypes import FLOAT8, FLOATS, INT8, ITEMSIZE
from cubinet_aot.families import FAMILIES

ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100f", "sm_120f")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "e4m3": "float8_e4m3fn",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "col": "column",
    "rowmajor": "row",
    "columnmajor": "column",
}


@dataclass(frozen=True)
class Parser:
    """Checks one value and gives its usual form. `schema` tells editors the same, in JSON Schema."""

    schema: dict[str, Any]
    parse: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        return self.parse(value)


def parser(**schema: Any) -> Callable[[Callable[[Any], Any]], Parser]:
    return partial(Parser, schema)


class BadValue(Exception):
    """Says what is wrong and what is allowed; the caller adds where."""


def not_among(value: object, allowed: Iterable[object]) -> str:
    names = [str(each) for each in allowed]
    close = difflib.get_close_matches(str(value), names, 1)
    return f"{value!r:.80} is not one of {', '.join(names)}" + (f"; did you mean {close[0]}?" if close else "")


def _bare(text: str) -> str:
    return re.sub(r"^torch\.|[-_\s]", "", text.strip().lower())


def word(*allowed: str) -> Parser:
    """One of these names, in any case, with or without separators."""
    aliases = {key: name for key, name in _ALIASES.items() if name in allowed}
    spellings = {_bare(name): name for name in allowed} | aliases

    @parser(enum=[*allowed, *aliases])
    def parse(value: Any) -> str:
        if not isinstance(value, str) or _bare(value) not in spellings:
            raise BadValue(not_among(value, allowed))
        return spellings[_bare(value)]

    return parse


def number(allowed: range | tuple[int, ...]) -> Parser:
    bounds = {"minimum": allowed[0], "maximum": allowed[-1]} if isinstance(allowed, range) else {"enum": [*allowed]}

    @parser(type="integer", **bounds)
    def parse(value: Any) -> int:
        if type(value) is not int or value not in allowed:
            if isinstance(allowed, range):
                raise BadValue(f"{value!r:.80} is not a whole number from {allowed[0]} to {allowed[-1]}")
            raise BadValue(not_among(value, allowed))
        return value

    return parse


def extents(lengths: tuple[int, ...], example: str) -> Parser:
    @parser(type="array", items={"type": "integer", "minimum": 1}, minItems=min(lengths), maxItems=max(lengths))
    def parse(value: Any) -> tuple[int, ...]:
        if not isinstance(value, list) or len(value) not in lengths or not all(type(x) is int and x > 0 for x in value):
            raise BadValue(
                f"{value!r:.80} is not {' or '.join(map(str, lengths))} positive whole numbers, such as {example}"
            )
        return tuple(value)

    return parse


@parser(type="boolean")
def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise BadValue(f"{value!r:.80} is not true or false")
    return value


@parser(type="string", examples=["none", *BUILT_IN, "FILE.py:function"])
def _epilogue(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue(f"{value!r:.80} is not a string")
    return value.strip()


def _families(op: str) -> Parser:
    return word(*(name for name, family in FAMILIES.items() if family.op == op))


_GEMM_INPUT = word(*FLOATS, *INT8, *FLOAT8)
_LAYOUT = word("row", "column", "any")
_ALIGNMENT = number((1, 2, 4, 8, 16))
LIST_VALUED = ("tile", "cluster", "shape")
KEYS: dict[str, dict[str, Parser]] = {
    "gemm": {
        "arch": word(*ARCHS),
        "dtype": _GEMM_INPUT,
        "b_dtype": _GEMM_INPUT,
        "out_dtype": word(*FLOATS, "int32", "uint32"),
        "accumulator": word("float32", "float16", "int32"),
        "precision": word("full", "tf32", "fast"),
        "a_layout": _LAYOUT,
        "b_layout": _LAYOUT,
        "out_layout": _LAYOUT,
        "alignment": _ALIGNMENT,
        "out_alignment": _ALIGNMENT,
        "epilogue": _epilogue,
        "scaling": word("none", "row", "block"),
        "grouped": flag,
        "family": _families("gemm"),
        "tile": extents((2, 3), "[128, 256]"),
        "cluster": extents((2, 3), "[2, 1]"),
        "stages": number(range(2, 33)),
        "schedule": word("cooperative", "pingpong"),
    },
    "copy": {
        "arch": word(*ARCHS),
        "dtype": word(*ITEMSIZE),
        "out_dtype": word(*ITEMSIZE),
        "family": _families("copy"),
        "tile": extents((2,), "[64, 64]"),
    },
}
