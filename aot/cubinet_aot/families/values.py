"""How the values of a manifest's keys may be spelled."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)
Schema = dict[str, object]  # in JSON Schema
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
class Parser(Generic[T_co]):
    """Checks one value and gives its usual form. `schema` tells editors the same."""

    schema: Schema
    parse: Callable[[Any], T_co]  # takes whatever TOML can hold

    def __call__(self, value: object) -> T_co:
        return self.parse(value)

    @property
    def takes_a_list(self) -> bool:
        """Whether one value is itself a list, as a tile is."""
        return self.schema.get("type") == "array"


def parser(**schema: object) -> Callable[[Callable[[Any], T_co]], Parser[T_co]]:
    return lambda parse: Parser(schema, parse)


class BadValue(Exception):
    """Says what is wrong and what is allowed; the caller adds where."""


def not_among(value: object, allowed: Iterable[object]) -> str:
    names = [str(each) for each in allowed]
    close = difflib.get_close_matches(str(value), names, 1)
    return f"{value!r:.80} is not one of {', '.join(names)}" + (f"; did you mean {close[0]}?" if close else "")


def _bare(text: str) -> str:
    return re.sub(r"^torch\.|[-_\s]", "", text.strip().lower())


def word(*allowed: str) -> Parser[str]:
    """One of these names, in any case, with or without separators."""
    aliases = {key: name for key, name in _ALIASES.items() if name in allowed}
    spellings = {_bare(name): name for name in allowed} | aliases

    @parser(enum=[*allowed, *aliases])
    def parse(value: object) -> str:
        if not isinstance(value, str) or _bare(value) not in spellings:
            raise BadValue(not_among(value, allowed))
        return spellings[_bare(value)]

    return parse


def number(allowed: range | tuple[int, ...]) -> Parser[int]:
    bounds = {"minimum": allowed[0], "maximum": allowed[-1]} if isinstance(allowed, range) else {"enum": [*allowed]}

    @parser(type="integer", **bounds)
    def parse(value: object) -> int:
        if type(value) is not int or value not in allowed:
            if isinstance(allowed, range):
                raise BadValue(f"{value!r:.80} is not a whole number from {allowed[0]} to {allowed[-1]}")
            raise BadValue(not_among(value, allowed))
        return value

    return parse


def extents(lengths: tuple[int, ...], example: str) -> Parser[tuple[int, ...]]:
    @parser(type="array", items={"type": "integer", "minimum": 1}, minItems=min(lengths), maxItems=max(lengths))
    def parse(value: object) -> tuple[int, ...]:
        if not isinstance(value, list) or len(value) not in lengths or not all(type(x) is int and x > 0 for x in value):
            raise BadValue(
                f"{value!r:.80} is not {' or '.join(map(str, lengths))} positive whole numbers, such as {example}"
            )
        return tuple(value)

    return parse


@parser(type="boolean")
def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadValue(f"{value!r:.80} is not true or false")
    return value


def text(*examples: str) -> Parser[str]:
    @parser(type="string", examples=[*examples])
    def parse(value: object) -> str:
        if not isinstance(value, str):
            raise BadValue(f"{value!r:.80} is not a string")
        return value.strip()

    return parse
