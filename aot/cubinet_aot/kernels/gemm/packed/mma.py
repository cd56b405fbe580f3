"""Multiplies packed weights by `mma.sync`."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32, cute

from cubinet.format.weights.base import PAIRS_PER_STEP
from cubinet_aot.kernels.gemm.epilogue.fragment import assign, values_of
from cubinet_aot.kernels.gemm.packed.cells import STEPS_PER_HALF, Cells, add_scaled
from cubinet_aot.kernels.gemm.sm80.mma import multiply_add

_BLOCK = 8  # rows of the activations in one instruction
# For some steps of a cell: in each, a thread's two words for every block of the activations.
Activations = Callable[[range], list[list[Int32]]]


def accumulators(rows: int) -> cute.Tensor:
    """Zeros, for one slab and these rows of the activations."""
    values = cute.make_rmem_tensor((4, rows // _BLOCK), Float32)
    values.fill(0)
    return values


def multiply_cell(
    cells: Cells, totals: Sequence[cute.Tensor], slabs: Sequence[Int32], activations: Activations
) -> None:
    """Add to each of `totals` the product for the slab at its address. The slabs share one read of the activations."""
    sums = [*totals]
    for half in range(2):
        by_step = activations(range(half * STEPS_PER_HALF, (half + 1) * STEPS_PER_HALF))
        for number, slab in enumerate(slabs):
            weights = cells.widen(cells.read(slab, half))
            for stretch in cells.stretches(half):
                if stretch.starts_group:
                    sums[number] = accumulators(_BLOCK * cute.size(totals[number], mode=[1]))
                for step in stretch.steps:
                    own = weights[step * PAIRS_PER_STEP : (step + 1) * PAIRS_PER_STEP]
                    _multiply_step(sums[number], own, by_step[step], cells.pairs.dtype)
                if stretch.ends_group:
                    add_scaled(totals[number], sums[number], cells.group_scales(slab, stretch.group))


def _multiply_step(sums: cute.Tensor, weights: list[Int32], activations: list[Int32], dtype: str) -> None:
    for block in range(len(activations) // 2):
        own, words = sums[None, block], activations[2 * block : 2 * block + 2]
        assign(own, multiply_add((dtype, dtype, "float32"), weights, words, values_of(own)))
