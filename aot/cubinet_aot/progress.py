"""How long work reports its steps, with no knowledge of how they are shown."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, done: int, total: int, name: str, /) -> None:
        """`done` of `total` steps are finished, the last being `name`."""


def silent(done: int, total: int, name: str) -> None:
    """Shows nothing."""
