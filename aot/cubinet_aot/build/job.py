"""What passes between a build and its compile workers."""

from collections.abc import Generator

from msgspec import Struct

from cubinet.format.schema import Toolchain, Variant

SYMBOL_PREFIX = "cubinet_"  # a built-in kernel's symbol is this, then its label


class Job(Struct, frozen=True):
    """One variant to compile. `kernel` is "module:class"."""

    id: str
    label: str
    kernel: str
    variant: Variant
    toolchain: Toolchain
    may_spill: bool  # only with code of the user's
    sources: dict[str, bytes] = {}  # the files of a user's kernel


class Outcome(Struct, frozen=True):
    """An artifact's files by name, or why there are none."""

    files: dict[str, bytes] = {}
    error: str | None = None


Outcomes = Generator[tuple[Job, Outcome], None, None]  # closing it stops the work
