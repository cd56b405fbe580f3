"""Which of Cubinet's own modules a compile runs, and a digest of each that only a change of code alters."""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cubinet import errors
from cubinet.format.schema import sha256
from cubinet_aot.manifest.imports import Import, imports_of

ROOTS = {"cubinet": Path(errors.__file__).parent, "cubinet_aot": Path(__file__).parents[1]}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class _Module(NamedTuple):
    digest: str
    is_package: bool
    imports: list[Import]
    defined: set[str]  # by its own code, as opposed to by an import


@cache
def _parsed(module: str) -> _Module | None:
    """None if it is not one of ours."""
    top, *parts = module.split(".")
    if top not in ROOTS:
        return None
    place = ROOTS[top].joinpath(*parts)
    is_package = (place / "__init__.py").is_file()
    path = place / "__init__.py" if is_package else place.with_suffix(".py")
    if not path.is_file():
        return None
    tree = ast.parse(path.read_bytes())
    defined = set()
    attributes = set()
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ROOTS:
            # `import cubinet.errors` also gives the use of `cubinet.load`.
            attributes.add(Import(node.value.id, node.attr, node.attr))
    imports = imports_of(tree, module if is_package else module.rpartition(".")[0])
    return _Module(sha256(ast.dump(tree).encode()), is_package, [*imports, *attributes], defined)


def _needed(taken: Import, module: _Module) -> list[Import]:
    """The imports that stand behind one import of `module`.

    A package's `__init__.py` may import half of the loader. To follow all of that would rebuild every kernel after
    any edit, so a name that it only hands on leads to that name's home alone.
    """
    if not module.is_package or taken.name is None:
        return module.imports
    submodule = [Import(taken.path, None, taken.name)] if _parsed(taken.path) else []
    handed_on = [each for each in module.imports if each.bound in (taken.name, "*")]
    if taken.name in module.defined or not (submodule or handed_on):
        return [*submodule, *module.imports]
    return [*submodule, *handed_on]


def digests(imports: Iterable[Import]) -> dict[str, str]:
    """By module, all of ours that these imports use."""
    found: dict[str, str] = {}
    pending = list(imports)
    seen: set[Import] = set()
    while pending:
        taken = pending.pop()
        if taken in seen or (module := _parsed(taken.module)) is None:
            continue
        seen.add(taken)
        pending += _needed(taken, module)
        name = taken.module
        while name:  # each package on the way to it has run too
            if parsed := _parsed(name):
                found[name] = parsed.digest
            name = name.rpartition(".")[0]
    return found
