"""Moves tiles between global and shared memory with Hopper's tensor memory accelerator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import tensor_map as maps
from cutlass.experimental.cuda.tensor_map import TensorMap as TensorMap

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import ceil_div
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix

LINE = 128  # bytes in a row of the widest swizzle
_BITS = {8: cutlass.Uint8, 16: cutlass.Uint16, 32: cutlass.Uint32}
_SWIZZLES = {32: maps.TensorMapSwizzle.s32b, 64: maps.TensorMapSwizzle.s64b, 128: maps.TensorMapSwizzle.s128b}


def describe(
    address: Int64, element: Any, extents: Sequence[Any], strides: Sequence[Int64], box: Sequence[Any]
) -> TensorMap:
    """On the host. Axes go from the contiguous one outwards; `strides`, in bytes, leave that one out."""
    # The stride of an axis with one element is never used, and may be anything.
    units = [(stride >> 4) * Int64(extent > 1) for extent, stride in zip(extents[1:], strides, strict=True)]
    return maps.create_tensor_map_tiled(
        address,
        element if element is cutlass.TFloat32 else _BITS[element.width],  # TMA rounds to it; WGMMA would truncate
        extents,
        units,
        box,
        swizzle=_SWIZZLES[box[0] * element.width // 8],
        l2_promotion=maps.TensorMapL2Promotion.l2_256b,
    )


def handle(tensor_map: TensorMap) -> Int64:
    """In a kernel: the address by which instructions name a map."""
    return Int64(tensor_map.get_ptr().toint())


class Maps(NamedTuple):
    """In a kernel: an operand's map for whole tiles, and one whose boxes are only `edge_height` lines high.

    TMA takes about twice as long to fill a row past the edge with zeros as to load one. Such rows only
    feed results that are thrown away, so the last tile leaves them out.
    """

    whole: Int64
    edge: Int64
    edge_height: Int32


class Part(NamedTuple):
    """What one block loads of a tile in each stage. `bytes` counts what the other sharers send it too."""

    source: Int64
    batch: Int32
    row: Int32
    share: Int32  # the first line of each box that it loads
    boxes: Int32
    bytes: Int32


class TileLoader:
    """Loads `rows` × `depth` tiles of one operand, in the layout that WGMMA reads.

    A tile is a few boxes, each one swizzle line wide. Blocks that need the same tile each load a share
    of every box and multicast it. With `gated`, the two halves of the operand's rows alternate in eights.
    """

    def __init__(self, element: Any, rows: int, depth: int, *, k_major: bool, gated: bool) -> None:
        self.element, self.rows, self.depth, self.k_major, self.gated = element, rows, depth, k_major, gated
        self.size: int = element.width // 8
        self.width = LINE // self.size
        self.height, self.boxes = (rows, depth // self.width) if k_major else (depth, rows // self.width)
        self.bytes = rows * depth * self.size
        self.major_mode = OperandMajorMode.K if k_major else OperandMajorMode.MN

    def edge_height(self, rows: Int32, sharers: Int32) -> Int32:
        """On the host: the box that covers a last tile of `rows`. A second share must start on a swizzle's period."""
        step = 16 if self.gated else 1 + 7 * (sharers - 1)
        return cutlass.min(ceil_div(rows, sharers * step) * step, self.height // sharers)

    def describe(self, matrix: Matrix, batches: Int32, rows: Int32, depth: Int32, height: Int32) -> TensorMap:
        """On the host. The matrix's P axis is the operand's rows, and its Q axis is K."""
        if self.gated:
            extents, box = [depth, 8, 2, rows >> 4], [8, 2, height >> 4]
            strides = [matrix.p_stride, matrix.p_stride * (rows >> 1), matrix.p_stride * 8]
        else:
            extents, box = [depth, rows] if self.k_major else [rows, depth], [height]
            strides = [matrix.p_stride if self.k_major else matrix.q_stride]
        strides.append(matrix.batch_stride)
        return describe(matrix.address, self.element, [*extents, batches], strides, [self.width, *box, 1])

    def tiles(self, address: Int32, stages: int) -> cute.Tensor:
        """The stages in shared memory, as (rows, depth, stage)."""
        kinds, element = warpgroup.SmemLayoutAtomKind, self.element
        atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if self.k_major else kinds.MN_SW128, element)
        layout = cute.tile_to_shape(atom, (self.rows, self.depth, stages), (0, 1, 2) if self.k_major else (1, 0, 2))
        pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)

    def part(self, maps: Maps, batch: Int32, row: Int32, end: Int32, sharers: Int32, position: Int32) -> Part:
        """For the tile that starts at `row`, of the block at `position` among its sharers."""
        source, height, left = maps.whole, Int32(self.height) >> (sharers - 1), end - row
        if self.k_major:
            is_edge = left <= maps.edge_height * sharers
            source, height = ptx.select(is_edge, maps.edge, source), ptx.select(is_edge, maps.edge_height, height)
            boxes = ptx.select(left > 0, self.boxes, 0)
        else:
            boxes = ceil_div(cutlass.max(cutlass.min(left, self.rows), 0), self.width)
        return Part(source, batch, row, position * height, boxes, boxes * height * sharers * LINE)

    def _coordinates(self, box: int, part: Part, k: Int32) -> list[Any]:
        if self.gated:
            return [k + box * self.width, 0, 0, (part.row + part.share) >> 4, part.batch]
        inner, outer = (k, part.row) if self.k_major else (part.row, k)
        return [inner + box * self.width, outer + part.share, part.batch]

    def load(self, part: Part, k: Int32, target: Int32, barrier: Int32, mask: Int32 | None, policy: Int64) -> None:
        """`mask` has a bit for each block that gets it; 0 or None keeps it local."""
        peers = Int32(0) if mask is None else mask
        for box in range(self.boxes):
            coordinates, wanted = self._coordinates(box, part, k), part.boxes > (0 if self.k_major else box)
            copy = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            operands = f"[$0], [$1, {ptx.registers(7, len(coordinates))}], [$2]"
            text = f"@$3 {copy}.L2::cache_hint {operands}, $6;"
            if mask is not None:
                text += f" @$4 {copy}.multicast::cluster.L2::cache_hint {operands}, $5, $6;"
            address, ways = target + (box * self.height + part.share) * LINE, (peers == 0, peers != 0)
            ptx.asm(
                text, address, part.source, barrier, *(wanted & way for way in ways), Int16(peers), policy, *coordinates
            )
