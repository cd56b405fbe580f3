"""Loads tiles from global to shared memory with Hopper's tensor memory accelerator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import cutlass
from cutlass import Int16, Int32, Int64, Numeric, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import tensor_map
from cutlass.experimental.cuda.tensor_map import TensorMap as TensorMap
from cutlass.experimental.cuda.tensor_map import TensorMapL2Promotion, TensorMapSwizzle

from cubinet.format.dtypes import nbytes
from cubinet_aot.families.units import LINE, elements_in
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.common.numeric import TYPES
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix
from cubinet_aot.kernels.gemm.operands import Operands

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2 cache policies
_RAW_TYPES = {8: cutlass.Uint8, 16: cutlass.Uint16, 32: cutlass.Uint32}  # by width
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}  # by a line's bytes
_SWIZZLE_PERIOD = 8  # lines


def describe(
    address: Int64,
    element: type[Numeric],
    extents: Sequence[Int32 | int],
    strides: Sequence[Int64],
    box: Sequence[Int32 | int],
) -> TensorMap:
    """On the host. Axes go from the contiguous one outwards; `strides`, in bytes, leave that one out."""
    # A map counts strides in units of 16 bytes. That of an axis with one element is never used, and may be anything.
    units = [(stride >> 4) * Int64(extent > 1) for extent, stride in zip(extents[1:], strides, strict=True)]
    # TMA rounds float32 to TF32 as it loads, where WGMMA would truncate. All other types move as plain bits.
    moved_as = element if element is cutlass.TFloat32 else _RAW_TYPES[element.width]
    return tensor_map.create_tensor_map_tiled(
        address,
        moved_as,
        extents,
        units,
        box,
        swizzle=_SWIZZLES[box[0] * element.width // 8],
        l2_promotion=TensorMapL2Promotion.l2_256b,
    )


def handle(described: TensorMap) -> Int64:
    """In a kernel: the address by which instructions name a map."""
    return Int64(described.get_ptr().toint())


def prefetch_maps(handles: Sequence[Int64]) -> None:
    ptx.asm(" ".join(f"prefetch.tensormap [${i}];" for i in range(len(handles))), *handles)


class Maps(NamedTuple):
    """An operand's map for whole tiles, and one whose boxes are only `edge_height` lines high.

    TMA takes about twice as long to fill a row past the edge with zeros as to load one. Such rows only
    feed results that are thrown away, so the last tile leaves them out. In a kernel, the maps are handles.
    """

    whole: TensorMap | Int64
    edge: TensorMap | Int64
    edge_height: Int32


Source: TypeAlias = Maps | Operands  # a loader of plain runs of bytes needs no map


class Part(NamedTuple):
    """What one block loads of a tile in each stage."""

    source: Any  # a map's handle, or whatever another loader reads from
    batch: Int32
    row: Int32  # the tile's first
    first_line: Int32  # of each box; the lines before it are another block's to load
    boxes: Int32
    expected_bytes: Int32  # with those that the other block multicasts to this one


class Loader(Protocol):
    """What the producer needs of one operand."""

    stage_bytes: int
    gated: bool

    def part(self, source: Any, batch: Int32, row: Int32, end: Int32, blocks: Int32, position: Int32, /) -> Part: ...

    def load(
        self, part: Part, k: Int32, stage: Int32, barrier: Int32, mask: Int32 | None, policy: Int64, /
    ) -> None: ...


class TileLoader:
    """Loads `rows` × `depth` tiles of one operand, in the layout that WGMMA reads.

    A tile is a few boxes, each one swizzle line wide. Where two `blocks` need the same tile, each loads half
    of every box and multicasts it. With `gated`, the two halves of the operand's rows alternate in eights.
    """

    def __init__(self, dtype: str, rows: int, depth: int, *, k_major: bool, gated: bool, as_tf32: bool) -> None:
        self.rows, self.depth, self.k_major, self.gated = rows, depth, k_major, gated
        self.element = cutlass.TFloat32 if as_tf32 else TYPES[dtype]
        self.major_mode = OperandMajorMode.K if k_major else OperandMajorMode.MN
        self.box_width = elements_in(dtype, LINE)
        self.box_height = rows if k_major else depth
        self.boxes = (depth if k_major else rows) // self.box_width
        self.stage_bytes = nbytes(dtype, rows * depth)

    @cute.jit
    def describe(
        self,
        matrix: Matrix,
        batches: Int32,
        rows: Int32,
        depth: Int32,
        blocks: Int32,
        in_groups: cutlass.Constexpr[bool],
    ) -> Maps:
        """On the host. The matrix's P axis is the operand's rows, and its Q axis is K."""
        height = self.box_height // blocks
        whole = self._map(matrix, batches, rows, depth, height)
        edge, edge_height = whole.value, self._edge_height(rows, blocks, in_groups)
        if edge_height != height:  # a map is dear to encode, so an equal one is not encoded twice
            edge = self._map(matrix, batches, rows, depth, edge_height).value
        return Maps(whole, replace(whole, value=edge), edge_height)

    def _edge_height(self, rows: Int32, blocks: Int32, in_groups: bool) -> Int32:
        """The height of the boxes that cover the last tile."""
        if not self.k_major:
            return self.box_height // blocks  # rows run along the lines, so the last tile leaves out whole boxes
        # Groups end anywhere, so their short tiles get half a box.
        last_rows = cutlass.min(rows, self.rows // 2) if in_groups else (rows - 1) % self.rows + 1
        # A gate's box holds eight rows of each half. A second block's lines must start on a swizzle's period.
        step = 16 if self.gated else 1 + (_SWIZZLE_PERIOD - 1) * (blocks - 1)
        return cutlass.min(ceil_div(last_rows, blocks * step) * step, self.box_height // blocks)

    def _map(self, matrix: Matrix, batches: Int32, rows: Int32, depth: Int32, height: Int32) -> TensorMap:
        if self.gated:
            # Three axes in place of the rows: eight of them, then gate or up, then the next eight.
            extents, box = [depth, 8, 2, rows >> 4], [8, 2, height >> 4]
            strides = [matrix.p_stride, matrix.p_stride * (rows >> 1), matrix.p_stride * 8]
        elif self.k_major:
            extents, box, strides = [depth, rows], [height], [matrix.p_stride]
        else:
            extents, box, strides = [rows, depth], [height], [matrix.q_stride]
        strides.append(matrix.batch_stride)
        return describe(matrix.address, self.element, [*extents, batches], strides, [self.box_width, *box, 1])

    def tiles(self, address: Int32, stages: int) -> cute.Tensor:
        """The stages in shared memory, as (rows, depth, stage)."""
        kinds, element = warpgroup.SmemLayoutAtomKind, self.element
        atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if self.k_major else kinds.MN_SW128, element)
        layout = cute.tile_to_shape(atom, (self.rows, self.depth, stages), (0, 1, 2) if self.k_major else (1, 0, 2))
        pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)

    def part(self, maps: Maps, batch: Int32, row: Int32, end: Int32, blocks: Int32, position: Int32) -> Part:
        """For the tile that starts at `row`, of the block at `position` among the `blocks` that need it."""
        chosen, height = maps.whole, Int32(self.box_height) >> (blocks - 1)
        rows_left = end - row
        if self.k_major:
            is_edge = rows_left <= maps.edge_height * blocks
            chosen = ptx.select(is_edge, maps.edge, chosen)
            height = ptx.select(is_edge, maps.edge_height, height)
            boxes = ptx.select(rows_left > 0, self.boxes, 0)  # a cluster's second tile may lie wholly past the edge
        else:
            boxes = ceil_div(cutlass.max(cutlass.min(rows_left, self.rows), 0), self.box_width)
        return Part(chosen, batch, row, position * height, boxes, boxes * height * blocks * LINE)

    def _coordinates(self, box: int, part: Part, k: Int32) -> list[Int32 | int]:
        if self.gated:
            return [k + box * self.box_width, 0, 0, (part.row + part.first_line) >> 4, part.batch]
        inner, outer = (k, part.row) if self.k_major else (part.row, k)
        return [inner + box * self.box_width, outer + part.first_line, part.batch]

    def load(self, part: Part, k: Int32, stage: Int32, barrier: Int32, multicast: Int32 | None, policy: Int64) -> None:
        """Start loading into the stage at this address. The bytes are counted on `barrier` in each block they reach.

        `multicast` has a bit for each of those blocks. 0 keeps the load local, and None says that it always is.
        """
        mask = Int32(0) if multicast is None else multicast
        for box in range(self.boxes):
            coordinates = self._coordinates(box, part, k)
            wanted = part.boxes > (0 if self.k_major else box)
            address = stage + (box * self.box_height + part.first_line) * LINE
            is_local, is_multicast = mask == 0, mask != 0
            # The cluster's shape comes at run time, so both forms are there, each under its predicate.
            copy = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            operands = f"[$0], [$1, {ptx.registers(7, len(coordinates))}], [$2]"
            text = f"@$3 {copy}.L2::cache_hint {operands}, $6;"
            if multicast is not None:
                text += f" @$4 {copy}.multicast::cluster.L2::cache_hint {operands}, $5, $6;"
            predicates = wanted & is_local, wanted & is_multicast
            ptx.asm(text, address, part.source, barrier, *predicates, Int16(mask), policy, *coordinates)
