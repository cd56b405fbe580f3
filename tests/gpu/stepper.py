"""A user's kernel that takes Python numbers and updates a tensor in place. `stepper.toml` declares it."""

import cutlass
from cutlass import cute


@cute.kernel
def step_kernel(total: cute.Tensor, factor: cutlass.Float32, step: cutlass.Int64):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    total[row, column] = total[row, column] * factor + cutlass.Float32(step)


@cute.jit
def stepper(total: cute.Tensor, factor: cutlass.Float32, step: cutlass.Int64, stream):
    """A thread for each column, so more than 1024 of them cannot be launched."""
    step_kernel(total, factor, step).launch(grid=[total.shape[0], 1, 1], block=[total.shape[1], 1, 1], stream=stream)
