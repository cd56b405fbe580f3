"""`run`: a user's own kernel, checked against the operands that its manifest declared."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.schema import Parameter, Signature
from cubinet.format.view import View
from cubinet.ops.run.problem import CustomProblem
from cubinet.ops.spec import Definitions, Example, Given, Operand, Result, Spec, check_dtype, check_writable
from cubinet.ops.workload import Workload

_MAX_EXTENT = 2**31 - 1


class RunOptions(NamedTuple):
    signature: Signature


def symbols_of(signature: Signature) -> list[str]:
    """In the order of their first use. A workload's M is the first."""
    extents = [extent for parameter in signature.tensors for extent in parameter.shape]
    return [*dict.fromkeys(extent for extent in extents if isinstance(extent, str))]


class Run(Spec[RunOptions]):
    name = "run"
    kind = "custom"
    operands = ()
    keyed_by = (0, -1)
    has_reference = False

    def options(self, given: Given, definitions: Definitions) -> RunOptions:
        name, kinds = given
        signature = definitions.signature(name)
        if len(kinds) != len(signature.parameters):
            names = ", ".join(parameter.name for parameter in signature.parameters)
            raise ArgumentError(f"{name} takes ({names}), and got {len(kinds)} arguments")
        for parameter, kind in zip(signature.parameters, kinds, strict=True):
            numbers = ("int", "float") if parameter.dtype == "float32" else ("int",)
            allowed = ("tensor",) if parameter.shape else numbers
            if kind not in allowed:
                raise ArgumentError(f"{parameter.name} must be a {' or a '.join(allowed)}, not a {kind}")
        return RunOptions(signature)

    def operands_of(self, options: RunOptions) -> Sequence[Operand]:
        return [Operand(each.name, written=each.written, updated=each.written) for each in options.signature.tensors]

    def spelled(self, options: RunOptions) -> str:
        return options.signature.name

    def result(self, views: Mapping[str, View], options: RunOptions) -> Result:
        raise ArgumentError(f"{options.signature.name} writes only the tensors that it is given")

    def problem(self, views: Mapping[str, View], options: RunOptions) -> CustomProblem:
        signature = options.signature
        extents = _extents(views, signature)
        for parameter in signature.tensors:
            view = views[parameter.name]
            check_dtype(view, parameter.name, parameter.dtype)
            if view.shape != (wanted := _shape(parameter, extents)):
                raise ArgumentError(
                    f"{parameter.name} has shape {view.shape}, and must have {parameter.shape}, here {wanted}"
                )
            if max(view.shape) > _MAX_EXTENT:
                raise ArgumentError(f"{parameter.name} has shape {view.shape}, and an extent's limit is {_MAX_EXTENT}")
            if parameter.written:
                check_writable(view, parameter.name)
        for symbol, multiple in signature.multiples:
            if extents[symbol] % multiple:
                raise ArgumentError(
                    f"{symbol} is {extents[symbol]}, and {signature.name} needs a multiple of {multiple}"
                )
        return CustomProblem(views, signature)

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        """Its Python numbers are all 1."""
        if not workload.kernel:
            raise ArgumentError("the key kernel is missing")
        signature = definitions.signature(workload.kernel)
        symbols = symbols_of(signature)
        if len(workload.shape) != len(symbols[1:]):
            raise ArgumentError(f"shape: must have the extents of {signature.name} after M, which are {symbols[1:]}")
        extents = dict(zip(symbols, (m, *workload.shape), strict=False))
        operands = [_example(each, _shape(each, extents)) if each.shape else 1 for each in signature.parameters]
        return Example({}, positional=[signature.name, *operands])

    def workload(self, views: Mapping[str, View], options: RunOptions) -> tuple[Workload, int]:
        m, *shape = _extents(views, options.signature).values() or [1]
        return Workload(self.name, shape=tuple(shape), kernel=options.signature.name), m


def _extents(views: Mapping[str, View], signature: Signature) -> dict[str, int]:
    """Each symbol's value, by the first tensor that has it."""
    extents: dict[str, int] = {}
    for parameter in signature.tensors:
        for symbol, extent in zip(parameter.shape, views[parameter.name].shape, strict=False):
            if isinstance(symbol, str):
                extents.setdefault(symbol, extent)
    return extents


def _shape(parameter: Parameter, extents: Mapping[str, int]) -> tuple[int, ...]:
    """A symbol that no tensor gave a value is -1, which nothing matches."""
    return tuple(extents.get(each, -1) if isinstance(each, str) else each for each in parameter.shape)


def _example(parameter: Parameter, shape: tuple[int, ...]) -> View:
    if parameter.layout != "column":
        return View.dense(shape, parameter.dtype)
    *batch, rows, columns = shape
    *by_batch, by_column, by_row = View.dense_strides([*batch, columns, rows])
    return View.of(shape, [*by_batch, by_row, by_column], parameter.dtype)


RUN = Run()
