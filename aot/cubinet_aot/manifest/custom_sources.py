"""Gathers the files of a user's kernel. They are read here, but never run."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from cubinet.format.schema import sha256
from cubinet_aot.families.values import BadValue
from cubinet_aot.manifest.imports import imports_of

_RESERVED = {*sys.stdlib_module_names, "cutlass", "cubinet", "cuda", "numpy", "msgspec"}


class Sources(NamedTuple):
    entry: str  # "module:function"
    digest: str  # blind to comments and layout
    files: dict[str, bytes]  # by their path from the entry's folder


def package_of(file: str) -> str:
    """Where the relative imports of one of `Sources.files` start."""
    return ".".join(Path(file).parent.parts)


def _parsed(path: Path) -> tuple[bytes, ast.Module]:
    try:
        text = path.read_bytes()
        return text, ast.parse(text, str(path))
    except OSError as error:
        raise BadValue(f"{path}: {error.strerror}") from error
    except SyntaxError as error:
        raise BadValue(f"{path}:{error.lineno}: {error.msg}") from error


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """A package is taken whole. A folder with no `__init__.py` may hold anything, so it gives only what is named."""
    for part in module.split("."):
        folder = folder / part
        if folder.with_suffix(".py").is_file():
            yield folder.with_suffix(".py")
        if (folder / "__init__.py").is_file():
            yield from folder.rglob("*.py")


def gather(entry: str, folder: Path) -> Sources:
    """The file of `entry`, which is "FILE.py:function", and the modules beside it that it imports."""
    file, _, function = entry.rpartition(":")
    path = folder / file
    if path.suffix != ".py" or not path.stem.isidentifier() or not function.isidentifier():
        raise BadValue(f'{entry!r:.80} is not "FILE.py:function", with a file name that Python can import')
    if path.stem in _RESERVED:
        raise BadValue(f"{path} has the name of another Python module; rename it")
    files: dict[str, bytes] = {}
    trees: dict[str, str] = {}
    pending = [path]
    while pending:
        current = pending.pop()
        name = str(current.relative_to(path.parent))
        if name not in files:
            files[name], tree = _parsed(current)
            trees[name] = ast.dump(tree)
            for each in imports_of(tree, package_of(name)):
                pending += _files_of(each.path, path.parent)
    if f"'{function}'" not in trees[path.name]:
        raise BadValue(f"{path} has no function {function}")
    return Sources(f"{path.stem}:{function}", sha256(msgspec.json.encode(trees, order="sorted")), files)
