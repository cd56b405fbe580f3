"""The operators that stand for Cubinet's calls in a traced graph. The choice by shape is made inside them.

`kernels` names a loader or a plan by its content, and `call` spells the operation and its options.
"""

import ast
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import dtype_name
from cubinet.format.view import View
from cubinet.ops.methods import SPECS, Passed, as_key
from cubinet.ops.spec import Given, Number, Spec
from cubinet.runtime.kernels import launcher_named
from cubinet.runtime.names import parsed
from cubinet.torch import private
from cubinet.torch.tensors import check_no_derivative

_FUNCTIONAL_MODE = private.FUNCTIONAL_MODE()  # before anything is defined, so that a failed import can be tried again
_NUMBER = "<number>"  # stands in `call` for an option that comes among the scalars
_LINE = 16  # elements; rows this far apart are aligned in any dtype
Tensors = list[Tensor | None]


class Spelled(NamedTuple):
    """A call without its tensors and its numbers. Everything in it is a constant of the graph."""

    call: str
    names: tuple[str, ...]  # of the tensors
    written: tuple[int, ...]  # their positions


class _Read(NamedTuple):
    spec: Spec[Any]
    options: Given
    written: tuple[int, ...]
    has_numbers: bool


@cache
def _read(call: str) -> _Read:
    op, options, written = ast.literal_eval(call)
    return _Read(SPECS[op], options, written, _NUMBER in options)


def _is_number(option: object) -> bool:
    return isinstance(option, (int, float, torch.SymInt, torch.SymFloat)) and not isinstance(option, bool)


def without_numbers(options: Given) -> tuple[Given, list[Number]]:
    """A number among the options, such as `pad`, may be a symbol of the graph, so it cannot be spelled."""
    constants = tuple([_NUMBER if _is_number(option) else option for option in options])
    return constants, [option for option in options if _is_number(option)]


def _with_numbers(options: Given, scalars: list[Number]) -> Given:
    """The inverse: takes them off the front of `scalars`."""
    return tuple([as_key(scalars.pop(0)) if option == _NUMBER else option for option in options])


def spell(kernels: str, op: str, options: Given) -> Spelled:
    """For options without numbers."""
    spec = SPECS[op]
    options = tuple(dtype_name(option) if isinstance(option, torch.dtype) else option for option in options)
    named = spec.options(_with_numbers(options, [0] * len(options)), launcher_named(kernels).catalog)
    operands = spec.operands_of(named)
    written = tuple(position for position, operand in enumerate(operands) if operand.written)
    return Spelled(repr((op, options, written)), tuple(operand.name for operand in operands), written)


def is_tracing() -> bool:
    """Whether a dispatch mode is on, such as `make_fx`'s, `torch.export`'s or a user's own."""
    if torch.jit.is_tracing():
        raise ArgumentError("torch.jit.trace cannot record this call; use torch.export or torch.compile")
    is_included = private.IS_KEY_INCLUDED()
    return is_included(torch.DispatchKey.Python) or is_included(torch.DispatchKey.PreDispatch)


def record(launcher: str, passed: Passed) -> Tensor | None:
    """Make a call through the operators, which every dispatch mode sees."""
    options, numbers = without_numbers(passed.options)
    spelled = spell(launcher, passed.spec.name, options)
    for name, tensor in zip(spelled.names, passed.tensors, strict=True):
        is_placeholder = isinstance(tensor, (private.FAKE_TENSOR(), private.FUNCTIONAL_TENSOR()))
        if tensor is not None and not is_placeholder:
            check_plain(name, tensor)
    return call_operator(launcher, spelled, [*passed.tensors], [*numbers, *passed.scalars])


def check_plain(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if hasattr(type(tensor), "__tensor_flatten__") or tensor.is_nested or tensor.layout != torch.strided:
        raise ArgumentError(f"{name} must be a plain strided tensor, and is a {type(tensor).__name__}")


def call_operator(kernels: str, spelled: Spelled, tensors: Tensors, scalars: list[Number]) -> Tensor | None:
    """Dynamo traces this function too."""
    call, names, written = spelled
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None:
            check_no_derivative(name, tensor)
    if tensors[0] is None:
        if written == (0,):
            return torch.ops.cubinet.call(kernels, call, tensors, scalars)
        tensors[0] = torch.ops.cubinet.new_result(kernels, call, tensors)
    inputs = [None if position in written else tensor for position, tensor in enumerate(tensors)]
    torch.ops.cubinet.call_into(kernels, call, [tensors[position] for position in written], inputs, scalars)
    return tensors[0]


def _new_result(kernels: str, call: str, tensors: Tensors) -> Tensor:
    """An empty `out`, by the spec's rule. Extents may be symbols here, so a wrong call is refused when it runs."""
    spec, options, *_ = _read(call)
    first = next(tensor for tensor in tensors if tensor is not None)
    if not spec.operands:
        return first.new_empty(first.shape)  # only an element-wise stand-in for a torch operator comes without one
    named = spec.call(tensors, _with_numbers(options, [0] * len(options)), (), launcher_named(kernels).catalog)
    views = {name: View(tuple(each.shape), (), dtype_name(each.dtype)) for name, each in named.tensors.items()}
    shape, dtype = spec.result(views, named.options)
    return first.new_empty(shape, dtype=getattr(torch, dtype))


def _call(kernels: str, call: str, tensors: Tensors, scalars: list[Number]) -> Tensor:
    spec, options, _, has_numbers = _read(call)
    if not spec.operands:
        out = _new_result(kernels, call, tensors)
        _call_into(kernels, call, [out], tensors, scalars)
        return out
    if has_numbers:
        options = _with_numbers(options, scalars)
    return launcher_named(kernels)._launch(spec, tensors, options, scalars, False)


def _call_into(kernels: str, call: str, outputs: Sequence[Tensor], tensors: Tensors, scalars: list[Number]) -> None:
    spec, options, written, has_numbers = _read(call)
    for position, output in zip(written, outputs, strict=True):
        tensors[position] = output
    if has_numbers:
        options = _with_numbers(options, scalars)
    launcher_named(kernels)._launch(spec, tensors, options, scalars, False)


def _functionalize(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> None:
    """Write to a view by way of a temporary.

    Torch would rebuild the view from its base, at an offset that is wrong if the base has one too or if it changes
    from call to call. Its own `copy_` gets those right.
    """
    kernels, call, outputs, tensors, scalars = args
    spec, options, written, _ = _read(call)
    named = spec.options(_with_numbers(options, [0] * len(options)), launcher_named(kernels).catalog)
    operands = spec.operands_of(named)
    keeps_strides = parsed(kernels).plan is not None  # a plan takes no others
    with mode:
        targets = [_temporary(output, keeps_strides) if _is_view(output) else output for output in outputs]
        for position, target, output in zip(written, targets, outputs, strict=True):
            if target is not output and operands[position].updated:
                target.copy_(output)
    mode.__torch_dispatch__(operator, types, (kernels, call, targets, tensors, scalars), kwargs)
    with mode:
        for target, output in zip(targets, outputs, strict=True):
            if target is not output:
                output.copy_(target)


def _is_view(tensor: Tensor) -> bool:
    offset = tensor.storage_offset()
    return private.BASE_OF()(tensor) is not None or not isinstance(offset, int) or offset != 0


def _temporary(view: Tensor, keeps_strides: bool) -> Tensor:
    """In the view's order of axes, and at least as well aligned, so that whatever serves the one serves the other."""
    if keeps_strides or view.is_contiguous():
        return view.new_empty_strided(view.shape, view.stride())
    strides, reach = [0] * view.dim(), 1
    for depth, axis in enumerate(reversed(view.dim_order())):
        strides[axis] = reach
        reach *= view.shape[axis] if depth else (view.shape[axis] + _LINE - 1) // _LINE * _LINE
    return view.new_empty_strided(view.shape, strides)


_library = torch.library.Library("cubinet", "DEF")


def _define(schema: str, real: Callable[..., Any], meta: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=torch.Tag.needs_exact_strides)
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, meta, "Meta")  # `register_fake` would spend tens of milliseconds finding this source line


_define(
    "call(str kernels, str call, Tensor?[] tensors, Scalar[] scalars) -> Tensor",
    _call,
    lambda kernels, call, tensors, scalars: _new_result(kernels, call, tensors),
)
_define(
    "call_into(str kernels, str call, Tensor(a!)[] written, Tensor?[] tensors, Scalar[] scalars) -> ()",
    _call_into,
    lambda *_: None,
)
# Only a name for tracers: it is replaced by the allocation before any compiler sees it.
_library.define("new_result(str kernels, str call, Tensor?[] tensors) -> Tensor")
_library.impl("new_result", _new_result, "CompositeImplicitAutograd")
torch.library.register_torch_dispatch("cubinet::call_into", _FUNCTIONAL_MODE, _functionalize, lib=_library)
