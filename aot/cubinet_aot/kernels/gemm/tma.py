"""Moves tiles between global and shared memory with Hopper's tensor memory accelerator."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import tensor_map as maps
from cutlass.experimental.cuda.tensor_map import TensorMap as TensorMap

from cubinet.dtypes import ITEMSIZE
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.gemm.fragment import Matrix
from cubinet_aot.kernels.numeric import TYPES

PROMO = 3
LINE = 128  # bytes in a row of the widest swizzle
_BITS = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32}
_SWIZZLES = {32: maps.TensorMapSwizzle.s32b, 64: maps.TensorMapSwizzle.s64b, 128: maps.TensorMapSwizzle.s128b}


def describe(
    address: Int64, size: int, extents: Sequence[Any], strides: Sequence[Int64], box: Sequence[Any]
) -> TensorMap:
    """On the host. Axes go from the contiguous one outwards; `strides`, in bytes, leave that one out."""
    # The stride of an axis with one element is never used, and may be anything.
    units = [(stride >> 4) * Int64(extent > 1) for extent, stride in zip(extents[1:], strides, strict=True)]
    return maps.create_tensor_map_tiled(
        address, _BITS[size], extents, units, box, swizzle=_SWIZZLES[box[0] * size], l2_promotion=PROMO
    )


def handle(tensor_map: TensorMap) -> Int64:
    """In a kernel: the address by which instructions name a map."""
    return Int64(tensor_map.get_ptr().toint())


class TileLoader:
    """Loads `rows` × `depth` tiles of one operand, in the layout that WGMMA reads.

    A tile is a few boxes, each one swizzle line wide. Blocks that need the same tile each load a share
    of every box and multicast it. With `gated`, the two halves of the operand's rows alternate in eights.
    """

    def __init__(self, dtype: str, rows: int, depth: int, *, k_major: bool, gated: bool) -> None:
        self.dtype, self.rows, self.depth, self.k_major, self.gated = dtype, rows, depth, k_major, gated
        self.size = ITEMSIZE[dtype]
        self.width = LINE // self.size
        self.height, self.boxes = (rows, depth // self.width) if k_major else (depth, rows // self.width)
        self.bytes = rows * depth * self.size
        self.major_mode = OperandMajorMode.K if k_major else OperandMajorMode.MN

    def describe(self, matrix: Matrix, batches: Int32, rows: Int32, depth: Int32, sharers: Int32) -> TensorMap:
        """On the host. The matrix's P axis is the operand's rows, and its Q axis is K."""
        height, address = self.height // sharers, matrix.address
        if self.gated:
            strides = [matrix.p_stride, matrix.p_stride * (rows >> 1), matrix.p_stride * 8]
            return describe(address, self.size, [depth, 8, 2, rows >> 4], strides, [self.width, 8, 2, height >> 4])
        extents, stride = ([depth, rows], matrix.p_stride) if self.k_major else ([rows, depth], matrix.q_stride)
        return describe(address, self.size, [*extents, batches], [stride, matrix.batch_stride], [self.width, height, 1])

    def tiles(self, address: Int32, stages: int) -> cute.Tensor:
        """The stages in shared memory, as (rows, depth, stage)."""
        kinds, element = warpgroup.SmemLayoutAtomKind, TYPES[self.dtype]
        atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if self.k_major else kinds.MN_SW128, element)
        layout = cute.tile_to_shape(atom, (self.rows, self.depth, stages), (0, 1, 2) if self.k_major else (1, 0, 2))
        pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)

    def share(self, position: Int32) -> Int32:
        """The first line of each box that the block at `position` among the sharers loads."""
        return position * (self.height // 2)

    def _coordinates(self, box: int, batch: Int32, row: Int32, k: Int32, share: Int32) -> list[Any]:
        if self.gated:
            return [k + box * self.width, 0, 0, (row + share) >> 4]
        inner, outer = (k, row) if self.k_major else (row, k)
        return [inner + box * self.width, outer + share, batch]

    def load(
        self, source: Int64, spot: tuple[Int32, ...], target: Int32, barrier: Int32, mask: Int32 | None, policy: Int64
    ) -> None:
        """Load this block's share of the tile at `spot`: (batch, row, k, share). A `mask` of 0 keeps it local."""
        for box in range(self.boxes):
            coordinates = self._coordinates(box, *spot)
            copy = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            operands = f"[$0], [$1, {ptx.registers(6, len(coordinates))}], [$2]"
            text = f"@!$3 {copy}.L2::cache_hint {operands}, $5;"
            if mask is not None:
                text += f" @$3 {copy}.multicast::cluster.L2::cache_hint {operands}, $4, $5;"
            peers = Int32(0) if mask is None else mask
            address = target + (box * self.height + spot[3]) * LINE
            ptx.asm(text, address, source, barrier, peers != 0, Int16(peers), policy, *coordinates)
