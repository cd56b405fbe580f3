"""Which tile of the output a persistent block works on next: of one batched product, or of groups of rows."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import ceil_div
from cubinet_aot.kernels.gemm.operands import Extents, Gemm, Groups
from cubinet_aot.kernels.gemm.scheduler import TileOrder
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster


class Tile(NamedTuple):
    """One block's tile. `group` is the batch of B; the ends are those of `out`."""

    exists: Boolean
    batch: Int32
    group: Int32
    p: Int32
    q: Int32
    p_end: Int32
    q_end: Int32
    is_blank: Boolean  # its rows belong to no group, and are zero


class DenseTiles:
    """Their number is known on the host, and a tile's index says where it is."""

    def __init__(self, gemm: Gemm) -> None:
        self.tile_p, self.tile_q = gemm.tile_p, gemm.tile_q

    def cursor(self, _: Any) -> Any:
        return Int32(0)

    def find(
        self, cursor: Any, index: Int32, order: TileOrder, cluster: Cluster, extents: Extents, _: Any
    ) -> tuple[Any, Tile]:
        (batch, p, q), position = order.locate(index), cluster.position()
        p, q = (p * cluster.p + position.p) * self.tile_p, (q * cluster.q + position.q) * self.tile_q
        return cursor, Tile(index < order.count, batch, batch, p, q, extents.out_p, extents.out_q, Boolean(False))


class Window(NamedTuple):
    """32 groups, one in each lane: its rows, and the indices of its tiles."""

    first: Int32
    start: Int32
    end: Int32
    first_tile: Int32
    end_tile: Int32


def _scan(value: Int32, combine: Any) -> Int32:
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value = ptx.select(cute.arch.lane_idx() >= distance, combine(value, earlier), value)
    return value


class GroupedTiles:
    """Group sizes are on the device, so each warp reads them itself, a window at a time. Indices only grow.

    Offsets are clamped to the rows there are and never go back. The rows after the last form one more group.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.oriented, self.tile_m, self.tile_n = gemm.oriented, *gemm.design.tile[:2]

    def cursor(self, groups: Groups) -> Any:
        # Windows are read one after another, so all are fetched now.
        group = cute.arch.lane_idx() * 8
        ptx.asm("@$1 prefetch.global.L1 [$0];", groups.address + Int64(group) * groups.stride, group < groups.count)
        return Window(Int32(-32), Int32(0), Int32(0), Int32(0), Int32(0))

    def _advance(self, window: Window, groups: Groups, m: Int32, height: Int32, n_tiles: Int32) -> Window:
        lane, first = cute.arch.lane_idx(), window.first + 32
        rows_before, tiles_before = (cute.arch.shuffle_sync(value, 31) for value in (window.end, window.end_tile))
        address = groups.address + Int64(first + lane) * groups.stride
        offset = ptx.load(address, 4, when=first + lane < groups.count, otherwise=m)[0]
        end = _scan(cutlass.max(cutlass.min(offset, m), rows_before), cutlass.max)
        start = ptx.select(lane == 0, rows_before, cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0))
        tiles = ceil_div(end - start, height) * n_tiles
        end_tile = tiles_before + _scan(tiles, lambda x, y: x + y)
        return Window(first, start, end, end_tile - tiles, end_tile)

    @cute.jit
    def find(
        self, cursor: Window, index: Int32, order: TileOrder, cluster: Cluster, extents: Extents, groups: Groups
    ) -> tuple[Window, Tile]:
        (m, n), (blocks_m, blocks_n) = (self.oriented(extents.p, extents.q), self.oriented(cluster.p, cluster.q))
        height, n_tiles = self.tile_m * blocks_m, ceil_div(n, self.tile_n * blocks_n)
        holders = cute.arch.vote_ballot_sync(index < cursor.end_tile)
        while (holders == 0) & (cursor.first + 32 <= groups.count):
            cursor = self._advance(cursor, groups, m, height, n_tiles)
            holders = cute.arch.vote_ballot_sync(index < cursor.end_tile)
        lane = cute.arch.popc(~holders)
        start, end, first_tile = [
            cute.arch.make_warp_uniform(cute.arch.shuffle_sync(value, lane))
            for value in (cursor.start, cursor.end, cursor.first_tile)
        ]
        # Within a group, bands of tile rows sweep along N.
        local, band = index - first_tile, groups.band
        top = local // (band * n_tiles) * band
        rows = cutlass.max(cutlass.min(ceil_div(end - start, height) - top, band), 1)
        column = (local - top * n_tiles) // rows
        row = top + local - top * n_tiles - column * rows
        own_m, own_n = self.oriented(cluster.position().p, cluster.position().q)
        corner = start + row * height + own_m * self.tile_m, (column * blocks_n + own_n) * self.tile_n
        group = cursor.first + lane
        tile = Tile(
            holders != 0,
            Int32(0),
            cutlass.min(group, groups.count - 1),
            *self.oriented(*corner),
            *self.oriented(end, n),
            group >= groups.count,
        )
        return cursor, tile
