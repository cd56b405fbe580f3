"""Finds what a Python file imports, without running it."""

import ast
from collections.abc import Iterator
from typing import NamedTuple


class Import(NamedTuple):
    """`import module`, or `from module import name`. `bound` is what the importing file calls it."""

    module: str
    name: str | None
    bound: str

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]

    @property
    def path(self) -> str:
        """The module that it loads, if `name` is one."""
        return f"{self.module}.{self.name}" if self.name else self.module


def _running_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)


def imports_of(tree: ast.AST, package: str) -> list[Import]:
    """All that may run, those inside functions too. A relative one starts from `package`."""
    found = []
    for node in _running_nodes(tree):
        if isinstance(node, ast.Import):
            found += [Import(each.name, None, each.asname or each.name.partition(".")[0]) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            parts = package.rsplit(".", node.level - 1)[:1] if node.level else []
            module = ".".join(part for part in (*parts, node.module) if part)
            if module:
                found += [Import(module, each.name, each.asname or each.name) for each in node.names]
    return found
