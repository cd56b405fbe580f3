"""What Dynamo traces in place of a launch. It is imported only while Dynamo runs, since it needs all of that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cubinet.errors import ArgumentError
from cubinet.ops.spec import Given, Number
from cubinet.torch import operators, private

_comptime, _is_batched = private.COMPTIME(), private.IS_BATCHED()


def record(kernels: str, op: str, tensors: Sequence[Any], options: Given, scalars: Sequence[Number]) -> Tensor | None:
    constants, numbers = operators.without_numbers(options)
    numbers = [*numbers, *scalars]
    for number in numbers:  # noqa: B007  (the callback reads it)
        _comptime(_guard_the_sign_of_zero)
    call, names, written = _spell(kernels, op, constants)
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None:
            operators.check_plain(name, tensor)
            if _is_batched(tensor):
                raise ArgumentError(f"{name} is batched by vmap, which this call cannot follow")
    return operators.call_operator(kernels, operators.Spelled(call, names, written), [*tensors], numbers)


@torch.compiler.assume_constant_result
def _spell(kernels: str, op: str, options: Given) -> tuple[Any, ...]:
    return tuple(operators.spell(kernels, op, options))


def _guard_the_sign_of_zero(context: Any) -> None:
    """Dynamo guards a float by equality, so a graph made for 0.0 would also be run for -0.0."""
    number = context.get_local("number")
    if not number.is_python_constant() or repr(number.as_python_constant()) not in ("0.0", "-0.0"):
        return
    if source := private.TRACKER_OF()(number).source:
        as_text = private.CALL_SOURCE()(private.ATTRIBUTE_SOURCE()(source, "hex"))
        private.INSTALL_GUARD()(as_text.make_guard(private.EQUALS_MATCH()))
