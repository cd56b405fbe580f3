"""Single instructions on plain addresses: Int64 for global memory, Int32 for shared.

Data moves as Int32 words. An access narrower than a word uses the word's low bits.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int16, Int32, Int64
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def asm(text: str, *args: Any, results: Sequence[type] = (), pure: bool = False) -> list[Any]:
    """Emit PTX in which `$0`... are the results, then the arguments. Impure statements keep their order."""
    values = [(Int32(arg) if isinstance(arg, int) else arg).ir_value() for arg in args]
    types = [result.mlir_type for result in results]  # type: ignore[attr-defined]
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in types]
    constraints += [_CONSTRAINTS[str(value.type)] for value in values]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    output = llvm.inline_asm(packed, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(types) == 1:
        return [results[0](output)]
    return [results[i](llvm.extractvalue(kind, output, [i])) for i, kind in enumerate(types)]


def compute(opcode: str, result: type, *args: Any) -> Any:
    """An instruction that only maps its arguments to one result."""
    operands = ", ".join(f"${i}" for i in range(len(args) + 1))
    return asm(f"{opcode} {operands};", *args, results=[result], pure=True)[0]


def registers(first: int, count: int) -> str:
    """A vector operand."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _space(address: Int32 | Int64) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def load(
    address: Int32 | Int64, size: int, offset: int = 0, *, when: Boolean | None = None, otherwise: Any = 0
) -> list[Int32]:
    """`size` bytes. Where `when` is false nothing is read, and each word is `otherwise` (one value, or one each)."""
    count = max(1, size // 4)
    text = f"ld.{_space(address)}.{_ACCESS[size]} {registers(0, count)}, [${count}+{offset}];"
    if when is None:
        return asm(text, address, results=[Int32] * count)
    defaults = otherwise if isinstance(otherwise, list) else [otherwise] * count
    moves = "".join(f"mov.b32 ${i}, ${count + 2 + i}; " for i in range(count))
    return asm(f"{moves}@${count + 1} {text}", address, when, *defaults, results=[Int32] * count)


def store(
    address: Int32 | Int64, words: Sequence[Int32], size: int, offset: int = 0, *, when: Boolean | None = None
) -> None:
    """`size` bytes, where `when` holds."""
    text = f"st.{_space(address)}.{_ACCESS[size]} [$0+{offset}], {registers(1, len(words))};"
    if when is None:
        asm(text, address, *words)
    else:
        asm(f"@${len(words) + 1} {text}", address, *words, when)


def select(condition: Boolean, first: Any, second: Any) -> Any:
    """`first if condition else second`, without a branch. A Python number takes the other's type."""
    kind = next((type(value) for value in (first, second) if not isinstance(value, int | float)), Int32)
    suffix = {Float32: "f32", Int16: "b16", Int32: "b32", Int64: "b64"}[kind]
    return compute(f"selp.{suffix}", kind, kind(first), kind(second), Boolean(condition))


def wait_for_previous_kernel(arch: str) -> None:
    """Call before the first global access: a kernel may start while the one before it still runs."""
    if overlaps_launches(arch):
        asm("griddepcontrol.wait; griddepcontrol.launch_dependents;")


def overlaps_launches(arch: str) -> bool:
    """Whether the chip has programmatic dependent launch."""
    return not arch.startswith("sm_8")
