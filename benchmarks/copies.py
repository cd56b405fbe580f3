"""Copies beside eager torch, `torch.compile` and a kernel that only moves contiguous bytes."""

from collections.abc import Iterator

import torch

from benchmarks.limits import copy_dense
from benchmarks.report import Report
from cubinet_aot.tune.timing import copies_for, launches_for

SIZES = [2**16, 2**20, 2**24, 2**28, 2**30]
LARGE, COMPILED_SIZE = 2**28, 2**28


def views(count: int) -> Iterator[tuple[str, tuple[int, ...], object]]:
    """A name, a shape of about `count` elements, and the view of it to copy: a permutation or a slice."""
    rows = 1 << (count.bit_length() - 1) // 2
    columns, root = count // rows, 1 << (count.bit_length() - 1) // 3
    images = max(1, count // 2**22)
    side = int((count // images // 3) ** 0.5) // 4 * 4
    yield "contiguous", (count,), slice(None)
    yield "contiguous, odd", (count + 2,), slice(1, None)
    yield "row slice", (rows, columns + 64), slice(0, columns)
    yield "row slice, odd", (rows, columns + 3), slice(1, columns)
    yield "transpose", (rows, columns), (1, 0)
    yield "transpose, odd", (rows + 1, columns - 1), (1, 0)
    yield "BSHD to BHSD", (images, count // images // 1024, 8, 128), (0, 2, 1, 3)
    yield "BHSD to BSHD", (images, 8, count // images // 1024, 128), (0, 2, 1, 3)
    yield "NCHW to NHWC", (max(1, count // (128 * 784)), 128, 28, 28), (0, 2, 3, 1)
    yield "NHWC to NCHW", (max(1, count // (128 * 784)), 28, 28, 128), (0, 3, 1, 2)
    yield "NCHW to NHWC, 3 channels", (images, 3, side, side), (0, 2, 3, 1)
    yield "NHWC to NCHW, 3 channels", (images, side, side, 3), (0, 3, 1, 2)
    yield "reversal", (root, 8, count // root // root // 8, root), (3, 2, 1, 0)
    yield "reversal, odd", (root + 1, 7, count // root // root // 8 + 1, root - 1), (3, 2, 1, 0)


def tensors(shape, view, dtype: torch.dtype, launches: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = torch.empty(copies_for(size, launches), -(-size // 4096) * 512, dtype=torch.int64, device="cuda").random_()
    wholes = [each.view(torch.uint8)[:size].view(dtype).view(shape) for each in memory]
    sources = [whole[..., view] if isinstance(view, slice) else whole.permute(view) for whole in wholes]
    return sources, [torch.empty(source.shape, dtype=dtype, device="cuda") for source in sources]


def copy_in_place(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


def measure(report: Report, name: str, shape, view, dtype: torch.dtype, size: int) -> None:
    launches = launches_for(2 + size / 1e6)
    sources, targets = tensors(shape, view, dtype, launches)
    functions = {"torch": copy_in_place, "cubinet": lambda source, target: report.kernels.copy(source, out=target)}
    is_permutation = not isinstance(view, slice)
    if report.compiles and is_permutation and size == COMPILED_SIZE:
        functions["compiled"] = torch.compile(copy_in_place, dynamic=False, fullgraph=True)
    contenders = {
        key: lambda i, f=f: f(sources[i % len(sources)], targets[i % len(sources)]) for key, f in functions.items()
    }
    if size >= LARGE:
        dense = torch.empty(2, targets[0].nbytes // 4096 * 512, dtype=torch.int64, device="cuda").random_()
        contenders["ceiling"] = lambda _: copy_dense(*dense)
    aligned = is_permutation and "odd" not in name and "3 channels" not in name
    report.measure(
        contenders, launches, name=name, width=dtype.itemsize, size=size, permutation=is_permutation, aligned=aligned
    )


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    report = Report("copies", __doc__)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32):
        for size in SIZES:
            for case in views(size // dtype.itemsize):
                measure(report, *case, dtype, size)
    report.ratio("large aligned permutations, to the ceiling", "ceiling", lambda row: row["aligned"])
    report.ratio("other large copies, to the ceiling", "ceiling", lambda row: not row["aligned"])
    for peer in ("torch", "compiled"):
        report.ratio(f"large permutations, to {peer}", peer, lambda row: row["permutation"] and row["size"] >= LARGE)
    report.ratio("all, to torch", "torch", lambda row: True)
    report.write()
