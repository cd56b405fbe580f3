"""Where things lie in a Hopper GEMM's shared memory. Planning and the kernel both use it."""

from cubinet.format.dtypes import FLOAT8, ITEMSIZE
from cubinet.format.schema import SCALE_BLOCK, Variant

CAPACITY = 227 * 1024
_STAGING_PER_WARP = 4096
_BARRIERS = 1024
_SMALL_INBOX = 16 * 1024


def promotes(variant: Variant) -> bool:
    """Whether sums move out of the tensor core's short FP8 accumulator as they grow."""
    return variant.operands["a"].dtype in FLOAT8 and variant.precision != "fast"


class SharedMemory:
    """Byte offsets of the regions, and their total `size`."""

    def __init__(self, variant: Variant) -> None:
        design, operands = variant.design, variant.operands
        m, n, k = design.tile
        p, q = (n, m) if design.swap else (m, n)
        line = k * ITEMSIZE[operands["a"].dtype]
        self.tiles = 0, design.stages * p * line
        self.staging = design.stages * (p + q) * line

        rows, columns = design.fragment
        buffer = rows * columns * ITEMSIZE[operands["out"].dtype]
        tile_warps = design.warps // (2 if design.schedule == "pingpong" else 1)
        steps = m * n // (rows * columns * tile_warps * (2 if variant.epilogue and variant.epilogue.gated else 1))
        self.scale_bytes = k // SCALE_BLOCK * (4 * m + 32) * variant.block_scaled  # in each stage
        taken = self.staging + design.stages * self.scale_bytes + _BARRIERS
        room = min(_STAGING_PER_WARP, (CAPACITY - taken) // design.warps)
        most = {"direct": 0, "staged": 1, "tma": max(2, room // buffer)}[design.store]
        self.staging_buffers = max((count for count in range(1, most + 1) if steps % count == 0), default=0)
        self.scales = self.staging + design.warps * self.staging_buffers * buffer
        end = self.scales + design.stages * self.scale_bytes

        slots = max(-(-design.warps // split) * (split - 1) for split in range(1, design.cluster[2] + 1))
        self.inbox_bytes = slots * m * n * 4 // design.warps
        # A large inbox borrows the stages, at the price of a cluster barrier after the main loop.
        self.inbox_reuses_stages = self.inbox_bytes > _SMALL_INBOX
        self.inbox = 0 if self.inbox_reuses_stages else end
        self.ring_barriers = end + (0 if self.inbox_reuses_stages else self.inbox_bytes)
        self.inbox_barriers = self.ring_barriers + 16 * design.stages
        self.size = self.inbox_barriers + 8 * design.warps

    @property
    def fits_twice(self) -> bool:
        """Whether the next kernel's blocks can start beside this one's."""
        return 2 * self.size <= CAPACITY

    @property
    def fits(self) -> bool:
        return self.size <= CAPACITY and (not self.inbox_reuses_stages or self.inbox_bytes <= self.staging)
