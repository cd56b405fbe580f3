"""Writes the tables of the entry ABI into their page: python -m cubinet_aot.families.entry_table docs/bundle.md"""

import sys
from pathlib import Path

from cubinet.format.abi import KINDS, Kind, Section

START = "<!-- From loader/cubinet/format/abi.py, by `python -m cubinet_aot.families.entry_table docs/bundle.md`. -->"
END = "<!-- End of the generated tables. -->"
_STREAM = "| stream | | the CUDA stream to launch on |"


def _table(op: str, kind: Kind) -> str:
    lines = [f"### `{op}`", "", "| section | slot | holds |", "|---|---|---|"]
    for section in Section:
        if section is Section.ADDRESS:
            lines.append(_STREAM)
        lines += [f"| {section} | {rule.title} | {rule.meaning} |" for rule in kind.rules if rule.section is section]
    return "\n".join(lines)


def updated(page: str) -> str:
    """The page, with a table for each kind of artifact between its markers."""
    before, _, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"the page needs the line {START} and, after it, the line {END}")
    tables = [_table(op, kind) for op, kind in KINDS.items()]
    return before + "\n\n".join([START, *tables, END]) + after


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
