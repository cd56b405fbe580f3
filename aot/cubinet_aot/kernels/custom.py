"""Gives a user's CuTe DSL entry the same ABI as the built-in kernels."""

import pkgutil
from typing import Any

import cutlass
from cutlass import Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cubinet.format.schema import Variant
from cubinet_aot.kernels.common.entry import fake_tensor
from cubinet_aot.kernels.common.numeric import TYPES


class CustomKernel:
    shared_memory = 0  # only the user's launch knows

    def __init__(self, variant: Variant) -> None:
        assert variant.signature
        self.signature, self.constants = variant.signature, variant.constants
        self.entry = pkgutil.resolve_name(self.signature.entry)

    def fake_arguments(self) -> list[Any]:
        tensors, multiples = self.signature.tensors, dict(self.signature.multiples)
        symbols = dict.fromkeys(extent for each in tensors for extent in each.shape if isinstance(extent, str))
        extents: dict[Any, Any] = {symbol: cute.sym_int(divisibility=multiples.get(symbol, 1)) for symbol in symbols}
        fakes = [fake_tensor(each.operand, [extents.get(extent, extent) for extent in each.shape]) for each in tensors]
        scalars = [TYPES[each.dtype](0) for each in self.signature.parameters if not each.shape]
        return [*fakes, make_fake_stream(), *[Int64(0)] * len(fakes), *scalars]

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        """See "The entry" in docs/bundle.md."""
        self._call(arguments)

    def _call(self, arguments: Any) -> None:
        count = len(self.signature.tensors)
        tensors, stream = iter(zip(arguments[:count], arguments[count + 1 :], strict=False)), arguments[count]
        scalars, operands = iter(arguments[2 * count + 1 :]), []
        for parameter in self.signature.parameters:
            if not parameter.shape:
                operands.append(next(scalars))
                continue
            tensor, offset = next(tensors)
            address, space = tensor.iterator.toint() + offset, cutlass.AddressSpace.gmem
            pointer = cute.make_ptr(tensor.element_type, address, space, assumed_align=parameter.alignment)
            operands.append(cute.make_tensor(pointer, tensor.layout))
        self.entry(*operands, stream, **self.constants)
