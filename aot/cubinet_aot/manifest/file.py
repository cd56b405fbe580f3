"""Reads a manifest's file, its tables and their keys, with errors that say where."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cubinet_aot.errors import ManifestError
from cubinet_aot.families.values import BadValue, Parser, not_among

MAX_BYTES = 4 * 2**20
MAX_VARIANTS = 100_000
MAX_NAME = 100
T = TypeVar("T")
Document = dict[str, Any]  # as `tomllib` gives it


class Table(NamedTuple):
    """One `[[kind]]` table. `where` begins its errors, and `keys` leaves out its name."""

    where: str
    name: str
    keys: Document


def read_toml(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ManifestError(f"{path}: is larger than the limit of {MAX_BYTES} bytes")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ManifestError(f"{path}: is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{path}: is not valid TOML: {error}") from error


@contextmanager
def at_key(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise ManifestError(f"{where}: {key}: {error}") from error


def tables(document: Document, kind: str, path: Path) -> Iterator[Table]:
    found = document.get(kind, [])
    for number, table in enumerate(found if isinstance(found, list) else [found], 1):
        if not isinstance(table, dict):
            raise ManifestError(f"{path}: {kind} must be a table, written [[{kind}]]")
        name = table.get("name", kind)
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > MAX_NAME:
            raise ManifestError(
                f"{path}: [[{kind}]] {number}: name: {name!r:.80} is not 1 to {MAX_NAME} printable characters"
            )
        where = f"{path}: [[{kind}]] {repr(name) if 'name' in table else number}"
        yield Table(where, name.strip(), {key: value for key, value in table.items() if key != "name"})


def values_of(where: str, keys: Mapping[str, Parser[T]], key: str, value: object) -> list[T]:
    """One key of an entry as a list of checked values, whether it was written as a list or not."""
    if key not in keys:
        raise ManifestError(f"{where}: the key {not_among(key, ('name', *keys))}")
    if value == []:
        raise ManifestError(f"{where}: {key}: the list is empty, so the entry yields no variant")
    parse = keys[key]
    values = [value]
    if isinstance(value, list) and (not parse.takes_a_list or isinstance(value[0], list)):
        values = value
    with at_key(where, key):
        return list(dict.fromkeys(map(parse, values)))
