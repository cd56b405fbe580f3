"""Writes the TOML of manifests and tuning files. The loader suggests and records entries, so it lives here."""

import json
from collections.abc import Mapping, Sequence

Value = str | bool | int | float | Sequence["Value"] | Mapping[str, "Value"]


def value(item: Value) -> str:
    """One value, on one line. A mapping becomes an inline table."""
    if isinstance(item, str | bool):
        # JSON spells these as TOML does, but for leaving the delete character bare.
        return json.dumps(item, ensure_ascii=False).replace("\x7f", r"\u007f")
    if isinstance(item, int | float):
        return repr(item)
    if isinstance(item, Mapping):
        return "{ " + ", ".join(pair(key, each) for key, each in item.items()) + " }" if item else "{}"
    return "[" + ", ".join(map(value, item)) + "]"


def pair(key: str, item: Value, *, tall: bool = False) -> str:
    """`key = value`. With `tall`, a list gets a line for each element."""
    spelled = key if key.isascii() and key.isidentifier() else value(key)
    if tall and isinstance(item, Sequence):
        return "\n".join([f"{spelled} = [", *(f"  {value(each)}," for each in item), "]"])
    return f"{spelled} = {value(item)}"


def table(kind: str, keys: Mapping[str, Value]) -> str:
    """One `[[kind]]` table."""
    return "\n".join([f"[[{kind}]]", *(pair(key, item) for key, item in keys.items())])
