"""Gives a user's CuTe DSL entry the same ABI as the built-in kernels."""

import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Int64, cute
from cutlass._mlir import ir  # the DSL has no public way to ask what a function launches
from cutlass.cute.runtime import make_fake_stream

from cubinet.format.abi import Arguments, entry_of
from cubinet.format.schema import Parameter, Variant
from cubinet_aot.errors import BuildError
from cubinet_aot.kernels.common.entry import fake_tensor
from cubinet_aot.kernels.common.numeric import TYPES

# CUDA's launch configuration as LLVM spells it: the grid, the block, then the bytes of shared memory.
_LAUNCH_CONFIG = "!llvm.struct<(array<3 x i32>, array<3 x i32>, i64,"
_SHARED_MEMORY_FIELD = [0, 2]


def _operations(block: ir.Block) -> Iterator[ir.Operation]:
    """Those inside loops and branches too."""
    for view in block.operations:
        yield view.operation
        for region in view.operation.regions:
            for inner in region.blocks:
                yield from _operations(inner)


def _makes_a_stream(operation: ir.Operation, given: ir.BlockArgument) -> bool:
    """The entry is given one stream. The DSL casts any other from an integer, and the default one from 0."""
    return operation.name == "cuda.cast" and operation.result.type == given.type


def _is_shared_memory_field(address: ir.Value) -> bool:
    source = address.owner
    if isinstance(source, ir.Block) or source.operation.name != "llvm.getelementptr":
        return False
    is_config = str(source.attributes["elem_type"]).startswith(_LAUNCH_CONFIG)
    return is_config and list(source.attributes["rawConstantIndices"]) == _SHARED_MEMORY_FIELD


class CustomKernel:
    def __init__(self, variant: Variant) -> None:
        assert variant.signature
        self.signature = variant.signature
        self.constants = variant.constants
        self.abi = entry_of(variant)
        self.entry = pkgutil.resolve_name(self.signature.entry)

    def fake_arguments(self) -> list[Any]:
        multiples = dict(self.signature.multiples)
        # Tensors share one object for each symbol, so that the entry checks that their extents agree.
        symbols: dict[str, cute.SymInt] = {}

        def fake_extent(extent: int | str) -> int | cute.SymInt:
            if isinstance(extent, int):
                return extent
            if extent not in symbols:
                symbols[extent] = cute.sym_int(divisibility=multiples.get(extent, 1))
            return symbols[extent]

        tensors = self.signature.tensors
        fakes = Arguments(
            tensors={each.name: fake_tensor(each.operand, [*map(fake_extent, each.shape)]) for each in tensors},
            integers={},
            stream=make_fake_stream(),
            addresses={slot.name: Int64(0) for slot in self.abi.addresses},
            scalars={slot.name: TYPES[slot.dtype](0) for slot in self.abi.scalars},
        )
        return self.abi.pack(fakes)

    @cute.jit
    def __call__(self, *positional: Any) -> None:
        self._call(positional)  # as plain Python, which the DSL does not rewrite

    def _call(self, positional: Sequence[Any]) -> None:
        arguments = self.abi.unpack(positional)
        stream = arguments.stream
        operands = [self._operand(parameter, arguments) for parameter in self.signature.parameters]
        self.entry(*operands, stream, **self.constants)
        if any(_makes_a_stream(operation, stream) for operation in _operations(stream.owner)):
            raise BuildError(
                f"{self.signature.entry} launches a kernel on another stream than the one that it is given, so it "
                "would race with torch and be left out of CUDA graphs; pass stream=stream to every launch()"
            )

    @staticmethod
    def _operand(parameter: Parameter, arguments: Arguments[Any]) -> Any:
        if not parameter.shape:
            return arguments.scalars[parameter.name]
        tensor = arguments.tensors[parameter.name]
        address = tensor.iterator.toint() + arguments.addresses[parameter.name]
        space = cutlass.AddressSpace.gmem
        pointer = cute.make_ptr(tensor.element_type, address, space, assumed_align=parameter.alignment)
        return cute.make_tensor(pointer, tensor.layout)

    @staticmethod
    def launched_shared_memory(lowered: ir.Module) -> int:
        """The most that a launch asks for. A size that is computed at run time does not count."""
        sizes = [0]
        for operation in _operations(lowered.body):
            if operation.name == "llvm.store":
                value, address = operation.operands
                source = value.owner
                is_constant = not isinstance(source, ir.Block) and source.operation.name == "llvm.mlir.constant"
                if is_constant and _is_shared_memory_field(address):
                    sizes.append(source.attributes["value"].value)
        return max(sizes)
