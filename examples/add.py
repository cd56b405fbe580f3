"""An element-wise add in CuTe DSL, as a user's own kernel. add.toml declares it."""

import cutlass
from cutlass import cute


@cute.kernel
def add_kernel(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor):
    index = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
    rows, columns = out.shape
    if index < rows * columns:
        at = (index // columns, index % columns)
        out[at] = x[at] + y[at]


@cute.jit
def add(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor, stream, THREADS_PER_BLOCK: cutlass.Constexpr[int]):
    """For results of fewer than 2^31 elements."""
    blocks = (cute.size(out) + THREADS_PER_BLOCK - 1) // THREADS_PER_BLOCK
    add_kernel(x, y, out).launch(grid=[blocks, 1, 1], block=[THREADS_PER_BLOCK, 1, 1], stream=stream)
