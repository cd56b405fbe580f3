"""A call of a user's own kernel, checked against the operands that its manifest declared."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Artifact, Operand, Parameter, Signature, Tuned, custom_group
from cubinet.format.view import View, misaligned, power_of_two_in
from cubinet.selection.device import Device
from cubinet.selection.problem import Arguments, Choice, Problem, Ranker, check_writable

_MAX_EXTENT = 2**31 - 1


def _refusal(name: str, view: View, operand: Operand) -> str | None:
    unit = {"row": len(view.shape) - 1, "column": len(view.shape) - 2}.get(operand.layout)
    if unit is not None and view.shape[unit] > 1 and view.strides[unit] != 1:
        return f"it needs {name} {operand.layout}-major, and the call's is not"
    strides = [stride * ITEMSIZE[view.dtype] for axis, stride in enumerate(view.strides) if axis != unit]
    if (offered := min(map(power_of_two_in, [view.alignment, *strides]))) < operand.alignment:
        return misaligned(name, operand.alignment, offered)
    return None


def _check_shape(parameter: Parameter, view: View, extents: dict[str, int]) -> None:
    assert parameter.shape is not None
    for symbol, extent in zip(parameter.shape, view.shape, strict=False):
        if isinstance(symbol, str):
            extents.setdefault(symbol, extent)
    wanted = tuple(extents.get(each, each) if isinstance(each, str) else each for each in parameter.shape)
    if view.shape != wanted:
        raise ArgumentError(f"{parameter.name} has shape {view.shape}, and must have {parameter.shape}, here {wanted}")
    if max(view.shape) > _MAX_EXTENT:
        raise ArgumentError(f"{parameter.name} has shape {view.shape}, and an extent's limit is {_MAX_EXTENT}")


class CustomProblem(Problem):
    op = "custom"

    def __init__(self, views: Sequence[Any], options: tuple[Any, ...], signature: Signature) -> None:
        kinds, self.signature, self.views = options[1], signature, list(views)
        if len(kinds) != len(signature.parameters):
            names = ", ".join(parameter.name for parameter in signature.parameters)
            raise ArgumentError(f"{signature.name} takes ({names}), and got {len(kinds)} arguments")
        for parameter, kind in zip(signature.parameters, kinds, strict=True):
            allowed = ("tensor",) if parameter.shape else ("int", "float") if parameter.dtype == "float32" else ("int",)
            if kind not in allowed:
                raise ArgumentError(f"{parameter.name} must be a {' or a '.join(allowed)}, not a {kind}")
        self.names, extents = [parameter.name for parameter in signature.tensors], dict[str, int]()
        for parameter, view in zip(signature.tensors, views, strict=True):
            if view is None:
                raise ArgumentError(f"{parameter.name} must be a tensor, not None")
            if view.dtype != parameter.dtype:
                raise ArgumentError(f"{parameter.name} is {view.dtype}, and must be {parameter.dtype}")
            _check_shape(parameter, view, extents)
            if parameter.written:
                check_writable(view, parameter.name)
        for symbol, multiple in signature.multiples:
            if extents[symbol] % multiple:
                raise ArgumentError(
                    f"{symbol} is {extents[symbol]}, and {signature.name} needs a multiple of {multiple}"
                )
        self.written = [i for i, parameter in enumerate(signature.tensors) if parameter.written]
        self.size = sum(prod(views[i].shape) for i in self.written)
        self.is_empty, self.group = self.size == 0, custom_group(signature.name)
        self.tuning_key = self.group
        self._refusals = tuple(
            reason
            for parameter, view in zip(signature.tensors, views, strict=True)
            if (reason := _refusal(parameter.name, view, parameter.operand))
        )
        self.traits = self.group, self._refusals

    def __str__(self) -> str:
        return f"call of {self.signature.name} on {', '.join(map(str, self.views))}"

    def refusals(self, artifact: Artifact) -> list[str]:
        return [*self._refusals] if artifact.signature == self.signature else ["it is another kernel"]

    def ranker(self, artifacts: Sequence[Artifact], device: Device, *, batch_invariant: bool) -> Ranker:
        return _CustomRanker(artifacts, batch_invariant)

    def arguments(self, choice: Choice) -> Arguments:
        views = [
            view.declared_as(each.layout) for view, each in zip(self.views, self.signature.tensors, strict=True) if view
        ]
        return Arguments(views, (), range(len(views)))

    def manifest_entry(self) -> dict[str, Any]:
        return {}

    def obstacle(self, arch: str) -> str:
        return f"it takes a [[custom]] entry for {self.signature.name} on {arch} that accepts these tensors"


class _CustomRanker(NamedTuple):
    """Nothing is known of a user's kernel but what was measured."""

    artifacts: Sequence[Artifact]
    batch_invariant: bool

    def choices(self, problem: CustomProblem) -> list[Choice]:
        return [Choice(0.0, artifact, None, problem) for artifact in self.artifacts]

    def best(self, problem: CustomProblem) -> Choice | None:
        return next(iter(self.choices(problem)), None)

    def tuned(self, problem: CustomProblem, tables: Mapping[str, list[Tuned]]) -> Choice | None:
        """The winner for the next size up that was measured, or else for the largest."""
        if self.batch_invariant or not (rows := tables.get(problem.tuning_key)):
            return None
        winner = next((row for row in rows if row.m >= problem.size), rows[-1]).artifact
        return next((each._replace(tuned=True) for each in self.choices(problem) if each.artifact.id == winner), None)
