"""Ranks the artifacts that can serve a copy by their estimated time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cubinet.format.schema import Artifact
from cubinet.ops.copy.cost import cost
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice

if TYPE_CHECKING:
    from cubinet.ops.copy.problem import CopyProblem


class CopyRanker(NamedTuple):
    artifacts: Sequence[Artifact]
    device: Device

    def choices(self, problem: "CopyProblem") -> list[Choice]:
        return [Choice(cost(problem, artifact, self.device), artifact, None, problem) for artifact in self.artifacts]

    def best(self, problem: "CopyProblem") -> Choice | None:
        return min(self.choices(problem), key=lambda choice: choice.cost, default=None)

    def tuned(self, problem: "CopyProblem", tables: object) -> None:
        """Copies are not tuned."""
