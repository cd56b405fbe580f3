"""Copies tiles through shared memory, so that both reads and writes run along contiguous memory.

X is the direction in which the source is contiguous, and Y that of the destination. Each may be
made of a few axes, so that many short ones still fill a tile.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import MAX_RANK, RUN_RANK, Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import Divisor
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.copy.axes import Axes, Spot, locate
from cubinet_aot.kernels.copy.base import Copy, Ends

_LOADS_IN_FLIGHT = 32


class Tiles(NamedTuple):
    x: Axes
    y: Axes
    outer: Axes
    x_tiles: Divisor
    y_tiles: Divisor
    source_span: Int64  # in bytes


class Piece(NamedTuple):
    """What one thread reads at once. `left` counts the elements from it to the end of the source's X."""

    address: Int64
    exists: Boolean
    left: Int32
    place: Int32  # in shared memory


class TransposeCopy(Copy):
    integers = 2 * Axes.integers(RUN_RANK) + Axes.integers(MAX_RANK - 2)
    halo = 0  # rows before its own that a tile also reads
    vectors_per_piece = 1

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.tile_y, self.tile_x = variant.design.tile
        self.is_vector = variant.operands["out"].layout != "any"
        size = self.target_size
        self.x_width, self.y_width = (self.vector, 16 // size) if self.is_vector else (1, 1)
        self.pitch = max(128, self.tile_x * size) if self.is_vector else self.tile_x * size + max(4, size)
        self.read_lanes = min(32, self.tile_x // self.x_width)
        step = self.threads // self.read_lanes
        self.shared_memory = self.pitch * -(-(self.tile_y + self.halo) // step) * step

    def arguments(self, integers: list[Int64]) -> tuple[Int64, tuple[Any, ...]]:
        x, y, outer = (Axes.decode(integers, most) for most in (RUN_RANK, RUN_RANK, MAX_RANK - 2))
        x_tiles, y_tiles = (x.size - 1) // self.tile_x + 1, (y.size - 1 + max(self.halo - 1, 0)) // self.tile_y + 1
        span = sum((axis.source_extent - 1) * axis.source_stride for axis in x.axes + y.axes + outer.axes)
        tiles = Tiles(x, y, outer, Divisor.of(x_tiles), Divisor.of(y_tiles), span + self.source_size)
        return x_tiles * y_tiles * outer.size, (tiles,)

    @cute.kernel
    def kernel(self, ends: Ends, tiles: Tiles) -> None:
        rest, y = tiles.y_tiles.divmod(cute.arch.block_idx()[0])
        rest, x = tiles.x_tiles.divmod(rest)
        base = locate(tiles.outer, [rest])[0]
        shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())
        corner = x * self.tile_x, y * self.tile_y
        ptx.wait_for_previous_kernel(self.variant.arch)
        self._read(ends, base, corner, tiles, shared)
        cute.arch.sync_threads()
        self._write(ends.target + base.target, corner, tiles, shared)

    def _offset(self, x: Any, y_group: Any) -> Int32:
        """Of an element in the first row of a group. Groups are swizzled apart, and single rows padded."""
        byte = x * self.target_size
        return y_group * (self.y_width * self.pitch) + (byte ^ ((y_group & 7) << 4) if self.is_vector else byte)

    def _read(self, ends: Ends, base: Spot, corner: tuple[Int32, Int32], tiles: Tiles, shared: Int32) -> None:
        thread, width, first = cute.arch.thread_idx()[0], self.x_width, tiles.x.axes[0]
        lanes = self.read_lanes
        xs = [(thread & (lanes - 1)) * width + x for x in range(0, self.tile_x, lanes * width)]
        height, top = self.tile_y + self.halo, corner[1] - self.halo
        own, step = Int32(cutlass.Uint32(thread) // lanes), self.threads // lanes
        ys = [own + y for y in range(0, height, step)]
        stride = self.source_size if self.is_vector else first.source_stride
        # Only a run of a single axis can be padded.
        x_end = Int32(tiles.x.size - first.extent + first.source_extent) * base.present - corner[0]
        columns = [(x, ends.source + base.source + Int64(corner[0] + x) * stride) for x in xs]
        batch = max(1, _LOADS_IN_FLIGHT // (len(xs) * self.vectors_per_piece * max(1, width * self.source_size // 4)))
        for start in range(0, len(ys), batch):
            rows, pieces = ys[start : start + batch], []
            for y, row in zip(rows, locate(tiles.y, [top + y for y in rows]), strict=True):
                exists = row.present != 0
                if self.halo:
                    exists &= (top + y >= 0) & (y < height)
                for x, address in columns:
                    place = (
                        self._offset(x, y >> (self.y_width.bit_length() - 1)) + (y & (self.y_width - 1)) * self.pitch
                    )
                    pieces.append(Piece(address + row.source, exists & (x < x_end), x_end - x, shared + place))
            self._move(pieces, ends, tiles)

    def _move(self, pieces: list[Piece], ends: Ends, tiles: Tiles) -> None:
        loaded = [ptx.load(piece.address, self.x_width * self.source_size, when=piece.exists) for piece in pieces]
        self._place(pieces, loaded, ends)

    def _place(self, pieces: list[Piece], loaded: list[list[Int32]], ends: Ends) -> None:
        for piece, words in zip(pieces, loaded, strict=True):
            words = self.padded(self.converted(words, self.x_width), piece.exists, ends)
            ptx.store(piece.place, words, self.x_width * self.target_size)

    def _write(self, target: Int64, corner: tuple[Int32, Int32], tiles: Tiles, shared: Int32) -> None:
        thread, width, size = cute.arch.thread_idx()[0], self.y_width, self.target_size
        lanes = min(8 if self.is_vector else 32, self.tile_y // width)
        groups = [(thread & (lanes - 1)) + group for group in range(0, self.tile_y // width, lanes)]
        xs = [Int32(cutlass.Uint32(thread) // lanes) + x for x in range(0, self.tile_x, self.threads // lanes)]
        stride = size if self.is_vector else tiles.y.axes[0].target_stride
        x_end, y_end = Int32(tiles.x.size) - corner[0], Int32(tiles.y.size) - corner[1]
        for start in range(0, len(xs), 8):
            columns = xs[start : start + 8]
            for x, column in zip(columns, locate(tiles.x, [corner[0] + x for x in columns]), strict=True):
                for group in groups:
                    first = shared + self._offset(x, group)
                    words = join([word for i in range(width) for word in ptx.load(first, size, i * self.pitch)], size)
                    address = target + column.target + Int64(corner[1] + group * width) * stride
                    ptx.store(address, words, width * size, when=(x < x_end) & (group * width < y_end))
