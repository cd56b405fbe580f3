"""A tensor without its data."""

from collections.abc import Sequence
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand

MAX_ALIGNMENT = 16


def power_of_two_in(value: int) -> int:
    """The largest power of two, up to `MAX_ALIGNMENT`, that divides `value`."""
    value |= MAX_ALIGNMENT
    return value & -value


def misaligned(name: str, needed: int, offered: int) -> str:
    return f"it needs {name}'s address and strides aligned to {needed} bytes, and the call's are aligned to {offered}"


class View(NamedTuple):
    """Strides are in elements, and zero where the extent is 1. `alignment` is the address's, in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int = MAX_ALIGNMENT

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], dtype: str, address: int = 0) -> "View":
        if 1 in shape or 0 in shape:
            strides = [stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
        return View(tuple(shape), tuple(strides), dtype, power_of_two_in(address))

    @staticmethod
    def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
        strides, stride = [], 1
        for extent in reversed(shape):
            strides.append(stride)
            stride *= extent or 1
        return tuple(strides[::-1])

    @staticmethod
    def dense(shape: Sequence[int], dtype: str) -> "View":
        return View.of(shape, View.dense_strides(shape), dtype)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape} with strides {self.strides}"

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            last += (extent - 1) * stride
        return (last + 1) * ITEMSIZE[self.dtype]

    def declared_as(self, layout: str) -> "View":
        """With a unit stride where the layout has one, even if that axis has a single element."""
        strides = [*self.strides]
        if layout != "any":
            strides[-1 if layout == "row" else -2] = 1
        return View(self.shape, tuple(strides), self.dtype)

    def broadcast(self, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
        """Its strides when stretched to `shape` by NumPy's rules."""
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(own not in (1, wanted) for own, wanted in zip(self.shape, shape[extra:], strict=True)):
            raise ArgumentError(f"{name} has shape {self.shape}, which does not broadcast to {shape}")
        return (0,) * extra + self.strides


class Access(NamedTuple):
    """The alignment that a tensor offers under each layout, or 0 if it lacks that layout."""

    dtype: str
    row: int
    column: int
    any: int
    multiple: tuple[int, int]

    @staticmethod
    def of(matrices: View) -> "Access":
        (_, rows, columns), (batch, down, across), dtype, address = matrices
        size = ITEMSIZE[dtype]
        common = address | batch * size | MAX_ALIGNMENT
        row, column = common | down * size, common | across * size
        is_column_major = down == 1 or rows <= 1
        return Access(
            dtype,
            row & -row if across == 1 or columns <= 1 else 0,
            column & -column if is_column_major else 0,
            min(size, address),
            # Only column-major access needs a multiple of rows, so otherwise every M can share one ranker.
            (power_of_two_in(rows) if is_column_major else 1, power_of_two_in(columns)),
        )

    def refusal(self, name: str, operand: Operand) -> str | None:
        """Why this tensor is not what `operand` accepts, if so."""
        if self.dtype != operand.dtype:
            return f"it needs {name} in {operand.dtype}, and the call's is {self.dtype}"
        if not (offered := getattr(self, operand.layout)):
            return f"it needs {name} {operand.layout}-major, and the call's is not"
        if offered < operand.alignment:
            return misaligned(name, operand.alignment, offered)
        for axis, offered, needed in zip(("rows", "columns"), self.multiple, operand.multiple, strict=True):
            if offered < needed:
                return f"it needs {name}'s {axis} to number a multiple of {needed}"
        return None
