"""Copies between a few planes and their interleaving, as between NCHW and NHWC with three channels.

A tile holds every channel of some positions, in the interleaved order.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import Divisor
from cubinet_aot.kernels.common.numeric import element, join
from cubinet_aot.kernels.copy.axes import Axes, locate
from cubinet_aot.kernels.copy.base import Copy, Ends, Integers

_LOADS_IN_FLIGHT = 8
Placement = Callable[[Int32], Int32]  # from an offset in the tile to one in shared memory


class Planes(NamedTuple):
    channels: Divisor
    stride: Int64  # between planes, in bytes
    positions: Int64
    per_tile: Int32  # positions
    is_aligned: Int32  # whether both sides can move whole vectors
    tiles: Divisor
    outer: Axes


class Item(NamedTuple):
    """Some elements that are neighbours in global memory, and `step` bytes apart in the tile."""

    address: Int64
    offset: Int32
    step: Int32 | None  # None if they are neighbours there too
    exists: Boolean


def _swizzled(offset: Int32) -> Int32:
    """Puts the same 16 bytes of eight neighbouring lines in different banks."""
    return offset ^ ((offset >> 3) & 0x70)


class ChannelCopy(Copy):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.interleaves = variant.design.schedule == "interleave"
        (self.capacity,) = variant.design.tile  # elements
        self.shared_memory = self.capacity * self.target_size

    def decode(self, integers: Integers) -> tuple[Int64, Planes]:
        (channels,) = integers["channels"]
        (stride,) = integers["plane_stride"]
        (positions,) = integers["positions"]
        (per_tile,) = integers["per_tile"]
        (is_aligned,) = integers["is_aligned"]
        outer = Axes.decode(integers["outer"])
        tiles = (positions + per_tile - 1) // per_tile
        planes = Planes(
            Divisor.of(channels), stride, positions, Int32(per_tile), Int32(is_aligned), Divisor.of(tiles), outer
        )
        return tiles * outer.size, planes

    @cute.kernel
    def kernel(self, ends: Ends, planes: Planes) -> None:
        rest, tile = planes.tiles.divmod(cute.arch.block_idx()[0])
        (base,) = locate(planes.outer, [rest])
        ends = ends._replace(source=ends.source + base.source, target=ends.target + base.target)
        shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
        ptx.wait_for_previous_kernel(self.variant.arch)
        first = Int64(tile) * Int64(planes.per_tile)
        if planes.is_aligned == 0:
            self._copy(1, _swizzled, first, ends, planes, shared)
        elif planes.channels.value & 1 == 0:
            self._copy(self.vector, _swizzled, first, ends, planes, shared)
        else:
            # An odd number of channels spreads over the banks by itself.
            self._copy(self.vector, Int32, first, ends, planes, shared)

    def _copy(self, width: int, place: Placement, first: Int64, ends: Ends, planes: Planes, shared: Int32) -> None:
        """Move the tile whose positions start at `first`, in items of `width` elements."""
        size, channels = self.target_size, planes.channels.value
        count = Int32(cutlass.min(planes.positions - first, Int64(planes.per_tile)))
        shift = 5 if width == 1 else 3  # 2 ** shift lanes go along a plane before the next plane's turn

        def interleaved(address: Int64, own_size: int, index: Int32) -> Item:
            start = (first * Int64(channels) + Int64(index * width)) * own_size
            return Item(address + start, index * width * size, None, index * width < count * channels)

        def planar(address: Int64, own_size: int, index: Int32) -> Item:
            block, channel = planes.channels.divmod(index >> shift)
            position = ((block << shift) + (index & ((1 << shift) - 1))) * width
            start = Int64(channel) * planes.stride + (first + Int64(position)) * own_size
            return Item(address + start, (position * channels + channel) * size, channels * size, position < count)

        def at(offset: Int32) -> Int32:
            return shared + place(offset)

        source, target = (planar, interleaved) if self.interleaves else (interleaved, planar)

        def read(indices: list[Int32]) -> None:
            self._read([source(ends.source, self.source_size, index) for index in indices], width, at)

        def write(indices: list[Int32]) -> None:
            self._write([target(ends.target, size, index) for index in indices], width, at)

        self._sweep(width, read)
        cute.arch.sync_threads()  # threads write what others have read
        self._sweep(width, write)

    @cute.jit
    def _sweep(self, width: cutlass.Constexpr[int], move: cutlass.Constexpr[Callable[[list[Int32]], None]]) -> None:
        """Hand `move` this thread's items of the tile, a few at a time."""
        items = self.capacity // width
        step = min(items, self.threads * _LOADS_IN_FLIGHT)
        for start in cutlass.range(0, items, step, unroll=1):
            move([start + cute.arch.thread_idx()[0] + i for i in range(0, step, self.threads)])

    def _read(self, items: list[Item], width: int, at: Placement) -> None:
        size = self.target_size
        loaded = [ptx.load(item.address, width * self.source_size, when=item.exists) for item in items]
        for item, words in zip(items, loaded, strict=True):
            words = self.converted(words, width)
            if item.step is None:
                ptx.store(at(item.offset), words, width * size, when=item.exists)
                continue
            for i in range(width):
                ptx.store(at(item.offset + item.step * i), element(words, i, size), size, when=item.exists)

    def _write(self, items: list[Item], width: int, at: Placement) -> None:
        size = self.target_size
        for item in items:
            if item.step is None:
                words = ptx.load(at(item.offset), width * size)
            else:
                offset = ptx.select(item.exists, item.offset, 0)  # a missing item's elements may lie past the tile
                pieces = [ptx.load(at(offset + item.step * i), size) for i in range(width)]
                words = join([word for piece in pieces for word in piece], size)
            ptx.store(item.address, words, width * size, when=item.exists)
