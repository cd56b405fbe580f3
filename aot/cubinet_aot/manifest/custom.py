"""A manifest's `[[custom]]` entries: users' own CuTe DSL kernels. Their files are read here, but never run."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import msgspec

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import MAX_RANK, Design, Layout, Parameter, Signature, Variant
from cubinet.ops.run.spec import symbols_of
from cubinet.ops.workload import Workload
from cubinet_aot.errors import ManifestError
from cubinet_aot.families.kinds import ARCH
from cubinet_aot.families.values import BadValue, number, word
from cubinet_aot.manifest import custom_sources
from cubinet_aot.manifest.file import MAX_VARIANTS, at_key, read_toml, tables, values_of
from cubinet_aot.manifest.workload import Case, Declared

_TENSOR_DTYPE = word(*(name for name in ITEMSIZE if name not in ("bool", "float8_e8m0fnu")))
_SCALAR_DTYPE = word("float32", "int32", "int64")
_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\W\d]\w*\Z")]
_Constant = bool | int | Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)] | str


class _Operand(msgspec.Struct, forbid_unknown_fields=True):
    name: _Name
    dtype: Annotated[str, msgspec.Meta(extra_json_schema=_TENSOR_DTYPE.schema)]
    shape: Annotated[tuple[_Count | _Name, ...], msgspec.Meta(max_length=MAX_RANK)] = ()
    layout: str = "row"
    alignment: int | None = None
    written: bool = False


class Table(msgspec.Struct, forbid_unknown_fields=True):
    entry: str
    operands: list[_Operand]
    arch: Any = None  # checked as in every other entry
    parameters: dict[_Name, _Constant | Annotated[list[_Constant], msgspec.Meta(min_length=1)]] = {}
    multiple_of: dict[str, _Count] = {}
    tune: list[dict[str, _Count]] = []


class CustomKernel(NamedTuple):
    where: str
    signature: Signature
    sources: dict[str, bytes]
    archs: list[str]
    constants: dict[str, list[_Constant]]
    cases: list[Case]

    def variants(self) -> Iterator[Variant]:
        for arch in self.archs:
            for values in itertools.product(*self.constants.values()):
                yield Variant(
                    op="custom",
                    family="custom",
                    arch=arch,
                    operands={each.name: each.operand for each in self.signature.tensors},
                    design=Design(tile=(), schedule="custom", warps=0),  # only the user's code knows
                    signature=self.signature,
                    constants=dict(zip(self.constants, values, strict=True)),
                )


def _parameter(operand: _Operand) -> Parameter:
    dtype = (_TENSOR_DTYPE if operand.shape else _SCALAR_DTYPE)(operand.dtype)
    layouts = word("row", "any", "column") if len(operand.shape) > 1 else word("row", "any")
    layout = cast(Layout, layouts(operand.layout))
    alignments = number(tuple(each for each in (1, 2, 4, 8, 16) if each >= ITEMSIZE[dtype]))
    alignment = alignments(operand.alignment or ITEMSIZE[dtype])
    if operand.written and not operand.shape:
        raise BadValue("has no shape, so it is a Python number and cannot be written")
    return Parameter(operand.name, dtype, operand.shape, layout, alignment, operand.written)


def _case(signature: Signature, extents: dict[str, int]) -> Case:
    """An item of `tune`, as the workload that it is short for."""
    m, *shape = [extents[symbol] for symbol in symbols_of(signature)] or [1]
    workload = Workload("run", shape=tuple(shape), kernel=signature.name)
    return Case(signature.name, workload, m, Declared(signatures={signature.name: signature}))


def _kernel(where: str, name: str, table: Table, folder: Path) -> CustomKernel:
    parameters = []
    for operand in table.operands:
        with at_key(where, f"operands: {operand.name}"):
            parameters.append(_parameter(operand))
    if len({each.name for each in parameters}) < len(parameters) or not any(each.written for each in parameters):
        raise ManifestError(f"{where}: operands: need different names, and at least one with written = true")
    symbols = {extent for each in parameters for extent in each.shape if isinstance(extent, str)}
    if not table.multiple_of.keys() <= symbols or any(extents.keys() != symbols for extents in table.tune):
        raise ManifestError(
            f"{where}: multiple_of may name, and each of tune must name, the symbols {', '.join(sorted(symbols))}"
        )
    with at_key(where, "entry"):
        sources = custom_sources.gather(table.entry, folder)
    archs = values_of(where, {"arch": ARCH}, "arch", "" if table.arch is None else table.arch)
    constants = {key: value if isinstance(value, list) else [value] for key, value in table.parameters.items()}
    if (count := len(archs) * math.prod(map(len, constants.values()))) > MAX_VARIANTS:
        raise ManifestError(f"{where}: this makes {count} combinations, and the limit is {MAX_VARIANTS}")
    signature = Signature(
        name, sources.entry, sources.digest, tuple(parameters), tuple(sorted(table.multiple_of.items()))
    )
    cases = [_case(signature, extents) for extents in table.tune]
    try:
        for case in cases:
            case.problem()
    except ArgumentError as error:
        raise ManifestError(f"{where}: tune: {error}") from error
    return CustomKernel(where, signature, sources.files, archs, constants, cases)


def kernels(manifests: Sequence[Path]) -> list[CustomKernel]:
    found: dict[str, CustomKernel] = {}
    for path in dict.fromkeys(manifests):
        document = read_toml(path)
        for where, name, keys in tables(document, "custom", path):
            if name in found:
                raise ManifestError(f"{where}: the name is already that of {found[name].where}")
            try:
                table = msgspec.convert({"arch": document.get("arch")} | keys, Table)
            except msgspec.ValidationError as error:
                raise ManifestError(
                    f"{where}: {error}; an entry's keys are name, {', '.join(Table.__struct_fields__)}"
                ) from error
            found[name] = _kernel(where, name, table, path.parent)
    return [*found.values()]
