"""What passes between a build and its compile workers."""

from collections.abc import Generator

from msgspec import Struct

from cubinet.format.schema import Toolchain, Variant

SYMBOL_PREFIX = "cubinet_"  # a built-in kernel's symbol is this, then its label


class UserCode(Struct, frozen=True):
    """What a user's kernel is built from."""

    files: dict[str, bytes]
    libraries: dict[str, str]  # a digest of each that the files import
    strays: list[str]  # modules that they name and may not import; a new one must not leave the old artifact in use


class Job(Struct, frozen=True):
    """One variant to compile. `kernel` is "module:class"."""

    id: str
    label: str
    kernel: str
    variant: Variant
    toolchain: Toolchain
    may_spill: bool  # only with code of the user's
    user_code: UserCode | None = None


class Outcome(Struct, frozen=True):
    """An artifact's files by name, or why there are none."""

    files: dict[str, bytes] = {}
    error: str | None = None


Outcomes = Generator[tuple[Job, Outcome], None, None]  # closing it stops the work
