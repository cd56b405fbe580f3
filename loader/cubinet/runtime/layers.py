"""What an integration reports about the layers of a model."""

from typing import NamedTuple


class Acceleration(NamedTuple):
    """By module name: the layers that `accelerate` took, and why it left each of the others."""

    taken: list[str]
    left: dict[str, str]

    def __str__(self) -> str:
        summary = f"took {len(self.taken)} linear layers and left {len(self.left)}"
        return "\n".join([summary, *(f"  {name}: {reason}" for name, reason in self.left.items())])
