"""What a packed GEMM's entry adds to a plain one's."""

from cutlass import Int32, Int64

from cubinet.format.schema import Schedule, Variant
from cubinet.format.weights.layout import CELL_DEPTH, PANEL_HEADER, SLAB_ROWS
from cubinet_aot.kernels.common.division import ceil_div
from cubinet_aot.kernels.common.entry import Unpacked
from cubinet_aot.kernels.gemm.operands import Gemm, Operands
from cubinet_aot.kernels.gemm.packed.cells import Cells


class PackedGemm(Gemm):
    def __init__(self, variant: Variant) -> None:
        self.cells = Cells(variant)
        super().__init__(variant)

    def decode(self, arguments: Unpacked) -> tuple[Schedule, Operands]:
        """The weights' P axis then counts panels, and their Q axis cells."""
        config, operands = super().decode(arguments)
        cell_bytes = Int64(self.cells.layout.cell_bytes)
        panel_bytes = PANEL_HEADER + Int64(ceil_div(operands.extents.k, CELL_DEPTH)) * cell_bytes
        operands = operands._replace(left=operands.left._replace(p_stride=panel_bytes, q_stride=cell_bytes))
        if not self.gated:
            operands = _with_halves_apart(operands, Int32(*arguments.integers["packed_as_gated"]))
        return config, operands


def _with_halves_apart(operands: Operands, is_packed_as_gated: Int32) -> Operands:
    """Without a gate, rows that were interleaved for one go back to their own columns of the result."""
    extents, epilogue = operands.extents, operands.epilogue
    half = is_packed_as_gated * (extents.p >> 1)
    padding = is_packed_as_gated * (-extents.p & (SLAB_ROWS - 1))  # the last slab is finished whole
    tensors = tuple(matrix._replace(half=half) for matrix in epilogue.tensors)
    return operands._replace(
        out=operands.out._replace(half=half),
        extents=extents._replace(out_p=extents.p + padding),
        epilogue=epilogue._replace(tensors=tensors),
    )
