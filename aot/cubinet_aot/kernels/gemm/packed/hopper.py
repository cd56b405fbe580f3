"""The Hopper GEMM on packed weights. Only the weights' loads and the main loop differ from the plain one's."""

from collections.abc import Callable

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.schema import Schedule, Variant
from cubinet.format.weights.layout import CELL_DEPTH, PANEL_ROWS, SLAB_ROWS
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.common.entry import Unpacked
from cubinet_aot.kernels.gemm.epilogue.fragment import Matrix
from cubinet_aot.kernels.gemm.operands import Operands, Sides
from cubinet_aot.kernels.gemm.packed.cells import Cells, scale_rows
from cubinet_aot.kernels.gemm.packed.widening import WideningLoop
from cubinet_aot.kernels.gemm.sm90 import tma
from cubinet_aot.kernels.gemm.sm90.kernel import HopperGemm
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, ConsumerWarp
from cubinet_aot.kernels.gemm.sm90.scheduler import Work
from cubinet_aot.kernels.gemm.sm90.tiles import Tile

_PREFETCH = 48 * 1024  # bytes of its first weights that a block asks L2 for, under the kernel before


class CellLoader:
    """As `tma.TileLoader`, for a stage of one cell from each of the tile's panels. A cell is one bulk copy."""

    def __init__(self, cells: Cells, rows: int, *, gated: bool) -> None:
        self.cells, self.rows, self.gated = cells, rows, gated
        self.panels, self.cell_bytes = rows // PANEL_ROWS, cells.layout.cell_bytes
        self.stage_bytes = self.panels * self.cell_bytes

    def part(self, weights: Matrix, batch: Int32, row: Int32, end: Int32, *_: Int32) -> tma.Part:
        """Panels past the end are left out. Whatever their warps then multiply is never stored."""
        panels = ceil_div(cutlass.max(cutlass.min(end - row, self.rows), 0), PANEL_ROWS)
        return tma.Part(weights, batch, row, Int32(0), panels, panels * self.cell_bytes)

    def load(self, part: tma.Part, k: Int32, stage: Int32, barrier: Int32, _: Int32 | None, policy: Int64) -> None:
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        for panel in range(self.panels):
            source = self.cells.address(part.source, part.batch, part.row + panel * PANEL_ROWS, k)
            text = f"@$4 {copy} [$0], [$1], {self.cell_bytes}, [$2], $3;"
            ptx.asm(text, stage + panel * self.cell_bytes, source, barrier, policy, part.boxes > panel)


class HopperPackedGemm(HopperGemm):
    def __init__(self, variant: Variant) -> None:
        self.cells = Cells(variant)
        super().__init__(variant)

    def make_loaders(self) -> Sides[tma.Loader]:
        activations = tma.TileLoader(
            self.right.dtype, self.tile_q, CELL_DEPTH, k_major=True, gated=False, as_tf32=False
        )
        self.activations = activations
        return Sides(CellLoader(self.cells, self.tile_p, gated=self.gated), activations)

    def make_main_loop(self) -> WideningLoop:
        return WideningLoop(self.cells, self.activations, self.memory, self.consumer_warps)

    def decode(self, arguments: Unpacked) -> tuple[Schedule, Operands]:
        config, operands = super().decode(arguments)
        return config, self.cells.with_panels(operands)

    def describe(self, operands: Operands, cluster: Cluster) -> Sides[tma.Maps]:
        """The weights need no tensor map, so the activations' fills their parameters."""
        extents = operands.extents
        maps = self.activations.describe(operands.right, extents.batches, extents.q, extents.k, cluster.p, False)
        return Sides(maps, maps)

    def sources(self, maps: Sides[tma.Maps], operands: Operands) -> Sides[tma.Source]:
        return Sides(operands.left, maps.right)

    def prefetch(self, work: Work, tile: Tile) -> None:
        """A thread for each cell."""
        k_range, thread = self.scheduler.k_range(tile, work), cute.arch.thread_idx()[0]
        panels, size = self.tile_p // PANEL_ROWS, self.cells.layout.cell_bytes
        row, cell = tile.p + thread % panels * PANEL_ROWS, thread // panels
        count = cutlass.min(k_range.length, _PREFETCH // (panels * size))
        is_wanted = tile.exists & (tile.q == 0) & (row < work.operands.extents.p) & (cell < count)
        address = self.cells.address(work.operands.left, tile.b_batch, row, (k_range.first + cell) * CELL_DEPTH)
        ptx.asm(f"@$1 cp.async.bulk.prefetch.L2.global [$0], {size};", address, is_wanted)

    def multiply(
        self,
        warp: ConsumerWarp,
        state: Int32,
        k_tiles: Int32,
        when_issued: Callable[[], None],
        tile: Tile,
        operands: Operands,
    ) -> cute.Tensor:
        scales = self.cells.row_scales(operands, tile.b_batch, tile.p + warp.number * SLAB_ROWS)
        totals = self.main_loop.run(warp, state, k_tiles, when_issued)
        scale_rows(totals, scales)
        return totals
