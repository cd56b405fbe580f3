"""Where a packed matrix's bytes lie. Built artifacts depend on this, so a change needs a new field of `Packing`.

A matrix is padded and cut into *panels* of 64 rows. A panel is a float32 scale for each row, and then a *cell* for
each 128 of K, so that a kernel reads one run of memory. A cell is four *slabs* of 16 rows, one for each warp:

    codes    by vector, then lane: each lane's words, in the order in which it multiplies them
    scales   by group, then row: float32, if the format scales its groups' sums
    tags     by group, then row: a byte each, if the format has any

A lane works on two rows that are eight apart, so rows go in the order 0, 8, 1, 9 and so on. With a gate, a slab has
eight rows of the gate and then the same eight of up.
"""

from cubinet.format.schema import Packing
from cubinet.format.weights.formats import FORMATS

PANEL_ROWS, SLAB_ROWS = 64, 16
CELL_DEPTH, STEP_DEPTH = 128, 16  # along K; a step is one tensor-core instruction
SCALE_BYTES, VECTOR_BYTES = 4, 16
PANEL_HEADER = PANEL_ROWS * SCALE_BYTES


class Layout:
    """Offsets and sizes are in bytes."""

    def __init__(self, packing: Packing) -> None:
        self.format = FORMATS[packing.format]
        self.group_depth = packing.group_size or CELL_DEPTH
        self.groups = CELL_DEPTH // self.group_depth  # in a cell
        self.scales_groups = self.format.scales_sums and packing.group_size is not None

        self.scales_offset = SLAB_ROWS * CELL_DEPTH * self.format.bits // 8
        self.tags_offset = self.scales_offset + self.groups * SLAB_ROWS * SCALE_BYTES * self.scales_groups
        self.slab_bytes = self.tags_offset + self.groups * SLAB_ROWS * self.format.has_tags
        self.cell_bytes = self.slab_bytes * PANEL_ROWS // SLAB_ROWS

    def shape(self, n: int, k: int) -> tuple[int, int]:
        """Of the bytes that hold an N × K matrix: its panels, and the size of one."""
        return -(-n // PANEL_ROWS), PANEL_HEADER + -(-k // CELL_DEPTH) * self.cell_bytes
