"""A call of a user's own kernel. Nothing is known of its speed but what was measured."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Artifact, Parameter, Signature, Tuned, custom_group
from cubinet.format.toml import Value
from cubinet.format.view import View, misaligned, power_of_two_in
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice, Problem, Slots


def _refusal(parameter: Parameter, view: View) -> str | None:
    rank = len(view.shape)
    contiguous = {"row": rank - 1, "column": rank - 2}.get(parameter.layout)
    if contiguous is not None and view.shape[contiguous] > 1 and view.strides[contiguous] != 1:
        return f"it needs {parameter.name} {parameter.layout}-major, and the call's is not"
    strides = [stride * ITEMSIZE[view.dtype] for axis, stride in enumerate(view.strides) if axis != contiguous]
    offered = min(map(power_of_two_in, [view.alignment, *strides]))
    return misaligned(parameter.name, parameter.alignment, offered) if offered < parameter.alignment else None


class CustomProblem(Problem):
    kind = "custom"

    def __init__(self, views: Mapping[str, View], signature: Signature) -> None:
        self.views, self.signature = views, signature
        self.group = custom_group(signature.name)
        self._written = sum(prod(views[each.name].shape) for each in signature.tensors if each.written)
        self.is_empty = self._written == 0
        reasons = [_refusal(parameter, views[parameter.name]) for parameter in signature.tensors]
        self._refusals = tuple(reason for reason in reasons if reason)
        self.traits = self.group, self._refusals

    def __str__(self) -> str:
        return f"call of {self.signature.name} on {', '.join(map(str, self.views.values()))}"

    @property
    def tuning_m(self) -> int:
        """The elements that it writes."""
        return self._written

    @property
    def tuning_key(self) -> str:
        return self.group

    def refusals(self, artifact: Artifact) -> list[str]:
        return [*self._refusals] if artifact.signature == self.signature else ["it is another kernel"]

    def ranker(self, artifacts: Sequence[Artifact], device: Device, *, batch_invariant: bool) -> "CustomRanker":
        return CustomRanker(artifacts, batch_invariant)

    def slots(self, choice: Choice) -> Slots:
        tensors = {each.name: self.views[each.name].declared_as(each.layout) for each in self.signature.tensors}
        return Slots(tensors, integers={}, addresses={name: name for name in tensors})

    def manifest_entry(self) -> dict[str, Value]:
        return {}

    def obstacle(self, arch: str) -> str:
        return f"it takes a [[custom]] entry for {self.signature.name} on {arch} that accepts these tensors"


class CustomRanker(NamedTuple):
    artifacts: Sequence[Artifact]
    batch_invariant: bool

    def choices(self, problem: CustomProblem) -> list[Choice]:
        return [Choice(0.0, artifact, None, problem) for artifact in self.artifacts]

    def best(self, problem: CustomProblem) -> Choice | None:
        return next(iter(self.choices(problem)), None)

    def tuned(self, problem: CustomProblem, rows: Sequence[Tuned]) -> Choice | None:
        """The winner for the next size up that was measured, or else for the largest."""
        if self.batch_invariant:
            return None
        winner = next((row for row in rows if row.m >= problem.tuning_m), rows[-1]).artifact
        return next((each._replace(tuned=True) for each in self.choices(problem) if each.artifact.id == winner), None)
