"""The sizes that tiles are measured in. Planning and the kernels both use them."""

from cubinet.format.dtypes import BITS

LINE = 128  # bytes in a cache line, in one row of all the shared-memory banks, and in a line of the widest swizzle
VECTOR = 16  # bytes in a thread's widest access
KIB = 1024


def elements_in(dtype: str, size: int) -> int:
    """How many packed elements fit in `size` bytes."""
    return size * 8 // BITS[dtype]
