"""Copies tiles through shared memory, so that both reads and writes run along contiguous memory.

X is the direction in which the source is contiguous, and Y that of the destination. Each may be
made of a few axes, so that many short ones still fill a tile. In shared memory a tile's rows run along X,
and a strip is as many rows as one store takes elements from.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet.format.schema import Variant
from cubinet_aot.families.units import LINE, VECTOR
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import Divisor, log2
from cubinet_aot.kernels.common.numeric import join
from cubinet_aot.kernels.copy.axes import Axes, Spot, locate
from cubinet_aot.kernels.copy.base import Copy, Ends, Integers

_WORDS_IN_FLIGHT = 32
_COLUMNS_AT_ONCE = 8  # each holds registers for its offsets


class Tiles(NamedTuple):
    x: Axes
    y: Axes
    outer: Axes
    x_tiles: Divisor
    y_tiles: Divisor
    source_span: Int64  # in bytes


class Corner(NamedTuple):
    """Where a block's tile starts."""

    x: Int32
    y: Int32


class Piece(NamedTuple):
    """What one thread reads at once. `left` counts the elements from it to the end of the source's X."""

    address: Int64
    exists: Boolean
    left: Int32
    place: Int32  # in shared memory


class TransposeCopy(Copy):
    halo = 0  # rows before its own that a tile also reads
    vectors_per_piece = 1

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.tile_y, self.tile_x = variant.design.tile
        self.is_vector = variant.operands["out"].layout != "any"
        size = self.target_size
        if self.is_vector:
            self.x_width, self.y_width = self.vector, VECTOR // size
            self.pitch = max(LINE, self.tile_x * size)
        else:
            self.x_width = self.y_width = 1
            self.pitch = self.tile_x * size + max(4, size)
        self.read_lanes = min(32, self.tile_x // self.x_width)
        # Every pass stores all its rows, so there is room for a whole number of passes.
        rows_per_pass = self.threads // self.read_lanes
        passes = -(-(self.tile_y + self.halo) // rows_per_pass)
        self.shared_memory = self.pitch * passes * rows_per_pass

    def decode(self, integers: Integers) -> tuple[Int64, Tiles]:
        x, y, outer = (Axes.decode(integers[slot]) for slot in ("x", "y", "outer"))
        x_tiles = (x.size - 1) // self.tile_x + 1
        y_tiles = (y.size - 1 + max(self.halo - 1, 0)) // self.tile_y + 1  # a halo shifts rows into one more tile
        last = sum((axis.source_extent - 1) * axis.source_stride for axis in x.axes + y.axes + outer.axes)
        tiles = Tiles(x, y, outer, Divisor.of(x_tiles), Divisor.of(y_tiles), last + self.source_size)
        return x_tiles * y_tiles * outer.size, tiles

    @cute.kernel
    def kernel(self, ends: Ends, tiles: Tiles) -> None:
        rest, y = tiles.y_tiles.divmod(cute.arch.block_idx()[0])
        rest, x = tiles.x_tiles.divmod(rest)
        (base,) = locate(tiles.outer, [rest])
        shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())
        corner = Corner(x * self.tile_x, y * self.tile_y)
        ptx.wait_for_previous_kernel(self.variant.arch)
        self._read(ends, base, corner, tiles, shared)
        cute.arch.sync_threads()  # threads write what others have read
        self._write(ends.target + base.target, corner, tiles, shared)

    def _offset(self, x: Int32, strip: Int32) -> Int32:
        """Of an element in the first row of a strip. Strips are swizzled apart, and single rows padded."""
        byte = x * self.target_size
        strip_start = strip * (self.y_width * self.pitch)
        return strip_start + (byte ^ ((strip & 7) << 4) if self.is_vector else byte)

    def _read(self, ends: Ends, base: Spot, corner: Corner, tiles: Tiles, shared: Int32) -> None:
        """From the source into the tile, with lanes along X."""
        thread, first = cute.arch.thread_idx()[0], tiles.x.axes[0]
        lanes, width = self.read_lanes, self.x_width
        xs = [(thread & (lanes - 1)) * width + x for x in range(0, self.tile_x, lanes * width)]
        height, top = self.tile_y + self.halo, corner.y - self.halo
        own, step = Int32(cutlass.Uint32(thread) // lanes), self.threads // lanes
        ys = [own + y for y in range(0, height, step)]
        stride = self.source_size if self.is_vector else first.source_stride
        # Only a run of a single axis can be padded.
        x_end = Int32(tiles.x.size - first.extent + first.source_extent) * base.present - corner.x
        columns = [(x, ends.source + base.source + Int64(corner.x + x) * stride) for x in xs]

        words_per_row = len(xs) * self.vectors_per_piece * ptx.word_count(width * self.source_size)
        batch = max(1, _WORDS_IN_FLIGHT // words_per_row)
        for start in range(0, len(ys), batch):
            rows, pieces = ys[start : start + batch], []
            for y, row in zip(rows, locate(tiles.y, [top + y for y in rows]), strict=True):
                exists = row.present != 0
                if self.halo:
                    exists &= (top + y >= 0) & (y < height)
                for x, address in columns:
                    place = self._offset(x, y >> log2(self.y_width)) + (y & (self.y_width - 1)) * self.pitch
                    pieces.append(Piece(address + row.source, exists & (x < x_end), x_end - x, shared + place))
            self._move(pieces, ends, tiles)

    def _move(self, pieces: list[Piece], ends: Ends, tiles: Tiles) -> None:
        loaded = [ptx.load(piece.address, self.x_width * self.source_size, when=piece.exists) for piece in pieces]
        self._place(pieces, loaded, ends)

    def _place(self, pieces: list[Piece], loaded: list[list[Int32]], ends: Ends) -> None:
        for piece, words in zip(pieces, loaded, strict=True):
            words = self.padded(self.converted(words, self.x_width), piece.exists, ends)
            ptx.store(piece.place, words, self.x_width * self.target_size)

    def _write(self, target: Int64, corner: Corner, tiles: Tiles, shared: Int32) -> None:
        """From the tile to the destination, with lanes along Y."""
        thread, width, size = cute.arch.thread_idx()[0], self.y_width, self.target_size
        lanes = min(8 if self.is_vector else 32, self.tile_y // width)
        strips = [(thread & (lanes - 1)) + strip for strip in range(0, self.tile_y // width, lanes)]
        xs = [Int32(cutlass.Uint32(thread) // lanes) + x for x in range(0, self.tile_x, self.threads // lanes)]
        stride = size if self.is_vector else tiles.y.axes[0].target_stride
        x_end, y_end = Int32(tiles.x.size) - corner.x, Int32(tiles.y.size) - corner.y
        for start in range(0, len(xs), _COLUMNS_AT_ONCE):
            columns = xs[start : start + _COLUMNS_AT_ONCE]
            for x, column in zip(columns, locate(tiles.x, [corner.x + x for x in columns]), strict=True):
                for strip in strips:
                    first = shared + self._offset(x, strip)
                    elements = [word for i in range(width) for word in ptx.load(first, size, i * self.pitch)]
                    words = join(elements, size)
                    address = target + column.target + Int64(corner.y + strip * width) * stride
                    ptx.store(address, words, width * size, when=(x < x_end) & (strip * width < y_end))
