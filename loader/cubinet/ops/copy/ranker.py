"""Ranks the artifacts that can serve a copy by table, or by their estimated time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cubinet.format.schema import Artifact, Tuned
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

    def tuned(self, problem: "CopyProblem", rows: Sequence[Tuned]) -> Choice | None:
        """A measurement also holds for a smaller copy, down to half."""
        m = problem.tuning_m
        winner = next((row.artifact for row in rows if m <= row.m <= 2 * m), None)
        for artifact in self.artifacts:
            if artifact.id == winner:
                return Choice(cost(problem, artifact, self.device), artifact, None, problem, tuned=True)
        return None
