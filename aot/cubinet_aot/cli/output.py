"""How the command prints. Text from users is never read as markup."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from cubinet_aot.progress import Progress


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def report(data: object, text: str, json: bool) -> None:
    print(as_json(data) if json else printable(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


@contextmanager
def progress(verb: str) -> Iterator[Progress]:
    """A bar on a terminal, and a line for each step elsewhere. Both go to standard error."""
    if not sys.stderr.isatty():
        yield lambda done, total, name: print(f"[{done}/{total}] {printable(name)}", file=sys.stderr, flush=True)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn(verb), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, name: bar.update(task, completed=done, total=total)
