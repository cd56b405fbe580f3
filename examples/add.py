"""An element-wise add in CuTe DSL, as a user's own kernel. add.toml declares it."""

import cutlass
from cutlass import cute

PER_THREAD = 4  # elements; one would leave too few loads in flight to fill the memory's bandwidth


@cute.kernel
def add_kernel(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor):
    threads, columns, count = cute.arch.block_dim()[0], out.shape[1], cute.size(out)
    first = cute.arch.block_idx()[0] * threads * PER_THREAD + cute.arch.thread_idx()[0]
    # Past the end a thread reads the last element, so that no load waits behind a branch.
    indices = [cutlass.Uint32(cutlass.min(first + i * threads, count - 1)) for i in range(PER_THREAD)]
    places = [(index // cutlass.Uint32(columns), index % cutlass.Uint32(columns)) for index in indices]
    sums = [x[at] + y[at] for at in places]
    for i in cutlass.range_constexpr(PER_THREAD):
        if first + i * threads < count:
            out[places[i]] = sums[i]


@cute.jit
def add(x: cute.Tensor, y: cute.Tensor, out: cute.Tensor, stream, THREADS_PER_BLOCK: cutlass.Constexpr[int]):
    """For results of fewer than 2^30 elements."""
    blocks = cute.ceil_div(cute.size(out), THREADS_PER_BLOCK * PER_THREAD)
    add_kernel(x, y, out).launch(grid=[blocks, 1, 1], block=[THREADS_PER_BLOCK, 1, 1], stream=stream)
