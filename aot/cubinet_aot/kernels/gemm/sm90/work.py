"""How a Hopper GEMM is dealt out to clusters and their blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32

from cubinet.format.schema import Schedule
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import ceil_div
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.scheduler import TileOrder
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster
from cubinet_aot.kernels.gemm.sm90.tiles import DenseTiles, GroupedTiles, Tile


class Work(NamedTuple):
    operands: Operands
    order: TileOrder
    cluster: Cluster
    clusters: Int32
    k_tiles: Int32
    k_share: Int32  # K tiles for each block of a split, before the remainder is spread


class Dealer:
    def __init__(self, gemm: Gemm) -> None:
        self.oriented, self.variant, self.tile = gemm.oriented, gemm.variant, (gemm.tile_p, gemm.tile_q, gemm.tile_k)
        self.max_cluster = (*gemm.oriented(*gemm.design.cluster[:2]), gemm.design.cluster[2])
        self.tiles = GroupedTiles(gemm) if gemm.variant.grouped else DenseTiles(gemm)

    def cluster(self, extents: tuple[Any, ...]) -> Cluster:
        """Makes constants of the extents that this design does not cluster."""
        pairs = zip(extents, self.max_cluster, strict=True)
        return Cluster(*(extent if most > 1 else Int32(1) for extent, most in pairs))

    def deal(self, operands: Operands, schedule: Schedule) -> Work:
        """On the host."""
        extents, (tile_p, tile_q, tile_k) = operands.extents, self.tile
        cluster = self.cluster((*self.oriented(schedule.cluster_m, schedule.cluster_n), schedule.split))
        p_tiles, q_tiles = ceil_div(extents.p, tile_p * cluster.p), ceil_div(extents.q, tile_q * cluster.q)
        order = TileOrder.of(extents.batches, p_tiles, q_tiles, schedule.band)
        clusters, k_tiles = schedule.clusters, ceil_div(extents.k, tile_k)
        if not self.variant.grouped:
            # A cluster that splits K takes only one tile.
            clusters = cutlass.max(cutlass.min(clusters, order.count), order.count * Int32(cluster.k > 1))
        return Work(operands, order, cluster, clusters, k_tiles, k_tiles // cluster.k)

    def find(self, cursor: Any, index: Int32, work: Work) -> tuple[Any, Tile]:
        return self.tiles.find(cursor, index, work.order, work.cluster, work.operands.extents, work.operands.groups)

    def first(self, index: Int32, work: Work, meanwhile: Callable[[Tile], None] = lambda _: None) -> tuple[Any, Tile]:
        """Also waits for the previous kernel, after `meanwhile`. Groups are read from memory, so they wait at once."""
        if self.variant.grouped:
            ptx.wait_for_previous_kernel(self.variant.arch)
        found = self.find(self.tiles.cursor(work.operands.groups), index, work)
        if not self.variant.grouped:
            meanwhile(found[1])
            ptx.wait_for_previous_kernel(self.variant.arch)
        return found

    def k_range(self, tile: Tile, work: Work) -> tuple[Int32, Int32]:
        """This block's first K tile, and how many it has. A blank tile multiplies one from past the edge."""
        if self.variant.grouped:
            return ptx.select(tile.is_blank, work.k_tiles, 0), ptx.select(tile.is_blank, 1, work.k_tiles)
        if self.max_cluster[2] == 1:
            return Int32(0), work.k_tiles
        rank, longer = work.cluster.position().k, work.k_tiles - work.k_share * work.cluster.k
        return rank * work.k_share + cutlass.min(rank, longer), work.k_share + Int32(rank < longer)
