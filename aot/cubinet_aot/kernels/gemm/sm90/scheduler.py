"""The tile scheduler of the Hopper GEMM: which tiles each cluster takes, and which part of K each of its blocks.

It is static. Cluster c takes the tiles c, c + clusters and so on, and every warp works that out for itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32

from cubinet.format.schema import Schedule
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.raster import Raster
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster
from cubinet_aot.kernels.gemm.sm90.tiles import Cursor, DenseTiles, GroupedTiles, Tile


class Work(NamedTuple):
    """What the host hands the kernel."""

    operands: Operands
    raster: Raster
    cluster: Cluster
    clusters: Int32  # in the grid
    k_tiles: Int32
    k_tiles_per_block: Int32  # of a split, before the remainder is spread


class KRange(NamedTuple):
    """In K tiles."""

    first: Int32
    length: Int32


class TileScheduler:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.arch, self.is_grouped = gemm, gemm.variant.arch, gemm.variant.grouped
        along_m, along_n, along_k = gemm.design.cluster
        self.max_cluster = Cluster(*gemm.oriented(along_m, along_n), along_k)
        self.tiles = GroupedTiles(gemm) if self.is_grouped else DenseTiles(gemm)

    def with_constants(self, cluster: Cluster) -> Cluster:
        """Makes constants of the extents that this design does not cluster, so that their code folds away."""
        pairs = zip(cluster, self.max_cluster, strict=True)
        return Cluster(*(extent if most > 1 else Int32(1) for extent, most in pairs))

    def divide(self, operands: Operands, config: Schedule) -> Work:
        """On the host."""
        gemm, extents = self.gemm, operands.extents
        cluster = self.with_constants(Cluster(*gemm.oriented(config.cluster_m, config.cluster_n), config.split))
        # The raster counts a cluster's tiles as one.
        p_tiles = ceil_div(extents.p, gemm.tile_p * cluster.p)
        q_tiles = ceil_div(extents.q, gemm.tile_q * cluster.q)
        raster = Raster.of(extents.batches, p_tiles, q_tiles, config.band)
        clusters, k_tiles = config.clusters, ceil_div(extents.k, gemm.tile_k)
        if not self.is_grouped:
            clusters = cutlass.min(clusters, raster.count)
            # A cluster that splits K takes only one tile, because its inbox is used once.
            clusters = cutlass.max(clusters, raster.count * Int32(cluster.k > 1))
        return Work(operands, raster, cluster, clusters, k_tiles, k_tiles // cluster.k)

    def find(self, cursor: Cursor, index: Int32, work: Work) -> tuple[Cursor, Tile]:
        """This block's part of the tile at `index`, and the cursor to find later ones with."""
        return self.tiles.find(cursor, index, work.raster, work.cluster, work.operands)

    def first(
        self, index: Int32, work: Work, meanwhile: Callable[[Tile], None] = lambda _: None
    ) -> tuple[Cursor, Tile]:
        """As `find`. It also waits for the previous kernel, as late as it can: after `meanwhile`.

        That kernel may write the groups' offsets, so a grouped GEMM waits at once and does nothing meanwhile.
        """
        if self.is_grouped:
            ptx.wait_for_previous_kernel(self.arch)
        cursor, tile = self.find(self.tiles.start(work.operands), index, work)
        if not self.is_grouped:
            meanwhile(tile)
            ptx.wait_for_previous_kernel(self.arch)
        return cursor, tile

    def k_range(self, tile: Tile, work: Work) -> KRange:
        """What this block multiplies of a tile."""
        if self.is_grouped:
            # A blank tile multiplies one K tile from past the edge, which TMA fills with zeros.
            return KRange(ptx.select(tile.is_blank, work.k_tiles, 0), ptx.select(tile.is_blank, 1, work.k_tiles))
        if self.max_cluster.k == 1:
            return KRange(Int32(0), work.k_tiles)
        # The first few blocks of a split take one K tile more.
        rank, share = work.cluster.position().k, work.k_tiles_per_block
        remainder = work.k_tiles - share * work.cluster.k
        return KRange(rank * share + cutlass.min(rank, remainder), share + Int32(rank < remainder))
